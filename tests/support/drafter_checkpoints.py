"""Tiny random drafters in their released layouts, and the logits that each should give.

A reference takes the tokens that are known, of which the target has computed all but the last, and the drafts so far.
It returns the logits of the next draft, over the target's vocabulary, with -inf for a token that cannot be drafted.
"""

import json

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from support import checkpoints
from support.checkpoints import VOCABULARY

MASK_TOKEN = 399
HIDDEN_SIZE = 64
# Not the targets' heads, so that the two caches cannot be confused.
LAYERS = {
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": 96,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 300.0,
    "max_position_embeddings": 32,
    "vocab_size": VOCABULARY,
}


def speculators_config(method, layers, **keys):
    return keys | {
        "architectures": [f"{method.title()}Speculator"],
        "speculators_model_type": method,
        "speculators_config": {"algorithm": method, "verifier": {"name_or_path": "some/target"}},
        "transformer_layer_config": LAYERS | layers,
    }


def _layer_shapes(name, input_size=HIDDEN_SIZE, qk_norm=False):
    shapes = {
        "input_layernorm": (HIDDEN_SIZE,),
        "post_attention_layernorm": (HIDDEN_SIZE,),
        "self_attn.q_proj": (96, input_size),
        "self_attn.k_proj": (32, input_size),
        "self_attn.v_proj": (32, input_size),
        "self_attn.o_proj": (HIDDEN_SIZE, 96),
        "mlp.gate_proj": (96, HIDDEN_SIZE),
        "mlp.up_proj": (96, HIDDEN_SIZE),
        "mlp.down_proj": (HIDDEN_SIZE, 96),
    }
    if qk_norm:
        shapes |= {"self_attn.q_norm": (32,), "self_attn.k_norm": (32,)}
    return {f"{name}.{module}": shape for module, shape in shapes.items()}


def _random(shape):
    if len(shape) == 1:
        return 1 + 0.2 * torch.randn(shape)
    return 1.2 * shape[1] ** -0.5 * torch.randn(shape)


class _Drafter:
    """`config` is only written. The reference follows the other arguments, so it checks how the config is read."""

    def _save(self, folder, config, shapes, draft_vocab_size):
        torch.manual_seed(1)
        if draft_vocab_size:
            shapes = shapes | {"lm_head": (draft_vocab_size, HIDDEN_SIZE)}
        tensors = {f"{module}.weight": _random(shape) for module, shape in shapes.items()}
        self.token_ids = torch.arange(VOCABULARY)
        if draft_vocab_size and draft_vocab_size < VOCABULARY:
            self.token_ids = torch.randperm(VOCABULARY)[:draft_vocab_size].sort().values
            tensors["d2t"] = self.token_ids - torch.arange(draft_vocab_size)
            tensors["t2d"] = torch.isin(torch.arange(VOCABULARY), self.token_ids)
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        save_file(tensors, folder / "model.safetensors")
        self.folder = folder
        self.weights = {name.removesuffix(".weight"): tensor for name, tensor in tensors.items()}

    def _embed(self, target, tokens):
        return self.weights.get("embed_tokens", target.get_input_embeddings().weight)[tokens]

    def _head(self, target, x):
        logits = torch.full([VOCABULARY], -torch.inf)
        logits[self.token_ids] = linear(x, self.weights.get("lm_head", target.get_output_embeddings().weight))
        return logits.numpy()


def load_target(folder):
    return checkpoints.load(folder, dtype=torch.float32).requires_grad_(False)


def _hidden_states(target, known):
    """Entry i is the input of layer i, but the last is the final norm."""
    return [each[0] for each in target(torch.tensor([known[:-1]]), output_hidden_states=True).hidden_states]


class Eagle3(_Drafter):
    """transformers has no EAGLE-3, so the reference is written out."""

    def __init__(
        self,
        folder,
        config,
        *,
        target_layers,
        layers=("midlayer",),
        draft_vocab_size=VOCABULARY,
        target_hidden_size=HIDDEN_SIZE,
        window=None,
        features=(),
    ):
        self.target_layers = target_layers
        self.layers = layers
        self.window = window or torch.inf
        self.features = features
        width = target_hidden_size * len(target_layers)
        shapes = {"norm": (HIDDEN_SIZE,)}
        for index, name in enumerate(layers):
            shapes |= _layer_shapes(name, HIDDEN_SIZE if index else 2 * HIDDEN_SIZE, "qk_norm" in features)
            shapes[f"{name}.hidden_norm"] = (HIDDEN_SIZE,)
        if target_layers:
            shapes["fc"] = (HIDDEN_SIZE, width)
        if "embedding" in features:
            shapes["embed_tokens"] = (VOCABULARY, HIDDEN_SIZE)
        if "norm_before_fc" in features:
            shapes["input_norm"] = (width,)
        if "fc_norm" in features:
            shapes |= {f"fc_norm.{index}": (target_hidden_size,) for index in range(len(target_layers))}
        self._save(folder, config, shapes, draft_vocab_size)

    def logits(self, target, known, drafts):
        hidden = self._combine(_hidden_states(target, known))
        for depth in range(len(drafts) + 1):
            residual = self._run_layers(self._embed(target, (known + drafts[:depth])[1:]), hidden)[-1:]
            normed = self._norm(residual, "norm")
            hidden = torch.cat([hidden, normed if "norm_output" in self.features else residual])
        return self._head(target, normed[0])

    def _norm(self, x, name):
        return rms_norm(x, x.shape[-1:], self.weights[name], LAYERS["rms_norm_eps"])

    def _combine(self, hidden_states):
        if not self.target_layers:
            return hidden_states[-1]
        x = torch.cat([hidden_states[layer] for layer in self.target_layers], 1)
        if "norm_before_fc" in self.features:
            x = self._norm(x, "input_norm")
        if "fc_norm" in self.features:
            pieces = x.chunk(len(self.target_layers), 1)
            x = torch.cat([self._norm(piece, f"fc_norm.{index}") for index, piece in enumerate(pieces)], 1)
        return linear(x, self.weights["fc"])

    def _run_layers(self, embedding, residual):
        for name in self.layers:
            if name == self.layers[0]:
                normed = self._norm(residual, f"{name}.hidden_norm")
                x = torch.cat([self._norm(embedding, f"{name}.input_layernorm"), normed], 1)
                if "norm_before_residual" in self.features:
                    residual = normed
            else:
                x = self._norm(residual, f"{name}.input_layernorm")
            residual = residual + self._attend(x, f"{name}.self_attn")
            x = self._norm(residual, f"{name}.post_attention_layernorm")
            gate, up, down = (self.weights[f"{name}.mlp.{part}_proj"] for part in ("gate", "up", "down"))
            residual = residual + linear(silu(linear(x, gate)) * linear(x, up), down)
        return residual

    def _attend(self, x, name):
        positions = torch.arange(len(x))
        turns = torch.exp(1j * positions[:, None] * LAYERS["rope_theta"] ** -(torch.arange(16) / 16))

        def heads(part):
            out = linear(x, self.weights[f"{name}.{part}_proj"]).unflatten(1, (-1, 32)).transpose(0, 1)
            if part == "v":
                return out
            if "qk_norm" in self.features:
                out = self._norm(out, f"{name}.{part}_norm")
            turned = torch.complex(*out.chunk(2, -1)) * turns
            return torch.cat([turned.real, turned.imag], -1)

        age = positions[:, None] - positions
        out = scaled_dot_product_attention(*map(heads, "qkv"), (age >= 0) & (age < self.window), enable_gqa=True)
        return linear(out.transpose(0, 1).flatten(1), self.weights[f"{name}.o_proj"])


class DFlash(_Drafter):
    """The reference is transformers' Muse Glimmer assistant, which is a DFlash, with a mask for each type of layer."""

    def __init__(
        self,
        folder,
        config,
        *,
        target_layers,
        block_size,
        layer_types=("full_attention", "full_attention"),
        window=None,
        draft_vocab_size=None,
        features=(),
        scales=(1, 1, None),
    ):
        """`scales` are the embedding's and the logits', and then the logits' cap."""
        self.embedding_scale, self.logit_scale, self.logit_softcap = scales
        self.target_layers = target_layers
        self.block_size = block_size
        self.window = window or torch.inf
        self.features = features
        shapes = {"norm": (HIDDEN_SIZE,)}
        names = {"fc": "encoder.fc", "hidden_norm": "encoder.output_norm_enc"}
        fc, hidden_norm = names.values() if "transformers_names" in features else names
        shapes |= {fc: (HIDDEN_SIZE, HIDDEN_SIZE * len(target_layers)), hidden_norm: (HIDDEN_SIZE,)}
        for index in range(len(layer_types)):
            shapes |= _layer_shapes(f"layers.{index}", qk_norm=True)
        if "embedding" in features:
            shapes["embed_tokens"] = (VOCABULARY, HIDDEN_SIZE)
        self._save(folder, config, shapes, draft_vocab_size)

        own_config = transformers.MuseGlimmerAssistantConfig(
            **LAYERS,
            num_hidden_layers=len(layer_types),
            layer_types=list(layer_types),
            target_layer_ids=list(target_layers),
            attn_implementation="eager",
        )
        self._model = transformers.MuseGlimmerAssistantModel(own_config).requires_grad_(False).eval()
        weights = {f"{names.get(name, name)}.weight": tensor for name, tensor in self.weights.items()}
        self._model.load_state_dict({name: weights[name] for name in self._model.state_dict()})

    def logits(self, target, known, drafts):
        hidden_states = _hidden_states(target, known)
        context = torch.cat([hidden_states[layer] for layer in self.target_layers], 1)
        block = self.embedding_scale * self._embed(target, [known[-1]] + [MASK_TOKEN] * (self.block_size - 1))
        positions = torch.arange(len(context) + self.block_size)
        age = positions[len(context) :, None] - positions
        hidden = {
            "full_attention": (age < 0) & ("causal" in self.features),
            "sliding_attention": (age >= self.window) | ((age < 0) & ("causal_window" in self.features)),
        }
        masks = {kind: torch.where(is_hidden, -torch.inf, 0.0)[None, None] for kind, is_hidden in hidden.items()}
        rows = self._model(block[None], context[None], attention_mask=masks).last_hidden_state[0]
        logits = self.logit_scale * self._head(target, rows[len(drafts) + ("sample_from_anchor" not in self.features)])
        if self.logit_softcap:
            return self.logit_softcap * np.tanh(logits / self.logit_softcap)
        return logits


class Gemma4Assistant:
    """Written and run by transformers, as its candidate generator would."""

    def __init__(self, folder, target_folder, *, num_centroids=0, **text_keys):
        target = json.loads((target_folder / "config.json").read_text())
        family = target["model_type"]
        shared = (
            "vocab_size sliding_window head_dim global_head_dim num_key_value_heads num_global_key_value_heads "
            "attention_k_eq_v rope_parameters"
        )
        text_config = {key: target["text_config"][key] for key in shared.split()} | {
            "model_type": f"{family}_text",
            "hidden_size": 32,
            "intermediate_size": 96,
            "num_attention_heads": 2,
            "num_hidden_layers": 3,
            "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        }
        if family == "gemma4":
            text_config |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        config = transformers.AutoConfig.for_model(
            f"{family}_assistant",
            text_config=text_config | text_keys,
            backbone_hidden_size=HIDDEN_SIZE,
            use_ordered_embeddings=bool(num_centroids),
            num_centroids=num_centroids or 1,
            centroid_intermediate_top_k=3,
        )
        torch.manual_seed(1)
        self._model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False).eval()
        for name, parameter in self._model.named_parameters():
            # Scores are not divided by the root of the head's size.
            parameter.copy_(_random(parameter.shape) * (0.45 if "q_norm" in name else 1))
        for name, buffer in self._model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.4, 1.2)
            elif name.endswith("token_ordering"):
                buffer.copy_(torch.randperm(VOCABULARY))
        self._model.save_pretrained(folder)
        self.folder = folder

    def logits(self, target, known, drafts):
        outputs = target(
            torch.tensor([known[:-1]]), output_hidden_states=True, return_shared_kv_states=True, use_cache=False
        )
        kv = dict(outputs.shared_kv_states)
        # What the target's cache keeps of a window.
        window = self._model.config.text_config.sliding_window
        kv["sliding_attention"] = tuple(each[:, :, 1 - window :] for each in kv["sliding_attention"])
        hidden = outputs.hidden_states[-1][:, -1:]
        for token in [known[-1], *drafts]:
            inputs = torch.cat([target.get_input_embeddings()(torch.tensor([[token]])), hidden], -1)
            step = self._model(inputs_embeds=inputs, position_ids=torch.tensor([[len(known) - 1]]), shared_kv_states=kv)
            hidden = step.last_hidden_state
        logits = step.logits[0, 0]
        if self._model.config.use_ordered_embeddings:
            logits[logits == logits.min()] = -torch.inf
        return logits.numpy()
