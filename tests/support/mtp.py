"""Qwen3.5's multi-token prediction head: transformers' version of it, its GGUF tensors, and training."""

import numpy as np
import torch
from safetensors.torch import load_file
from transformers.modeling_layers import MtpModel

from support import checkpoints

_GGUF_NAMES = {
    "fc": "nextn.eh_proj",
    "pre_fc_norm_embedding": "nextn.enorm",
    "pre_fc_norm_hidden": "nextn.hnorm",
    "norm": "nextn.shared_head_norm",
}
_RELEASED_NAMES = {
    "layers.0.eh_proj.": "mtp.fc.",
    "layers.0.enorm.": "mtp.pre_fc_norm_embedding.",
    "layers.0.hnorm.": "mtp.pre_fc_norm_hidden.",
    "layers.0.post_norm.": "mtp.norm.",
    "layers.0.mtp_block.": "mtp.layers.0.",
}


class Reference:
    def __init__(self, folder):
        self.folder = folder
        self.model = checkpoints.load(folder, dtype=torch.float32)
        config = self.model.config.get_text_config()
        config.num_mtp_layers = 1
        config.mtp_layer_types = ["full_attention"]
        # It takes its kind of norm from the last layer, which has attention in the released models and not in ours.
        decoder = self.model.get_decoder()
        layers = decoder.layers
        decoder.layers = layers[: config.layer_types.index("full_attention") + 1]
        self.head = MtpModel.from_pretrained(self.model)
        decoder.layers = layers

    def hidden_states(self, token_ids):
        return self.model.get_decoder()(input_ids=token_ids, use_cache=False).last_hidden_state

    def run_head(self, hidden, next_token_ids):
        positions = torch.arange(hidden.shape[1]).expand(len(hidden), -1)
        if "mrope_section" in self.head.config.rope_parameters:
            positions = positions[None]
        return self.head.forward_layer(0, hidden, positions, None, input_ids=next_token_ids)

    @torch.no_grad()
    def draft_logits(self, tokens, drafts):
        """For the token after `drafts`, with no cache. At each further depth the head reads its own last output."""
        token_ids = torch.tensor([tokens + drafts])
        hidden = self.hidden_states(token_ids[:, : len(tokens) - 1])
        for _ in range(len(drafts) + 1):
            output = self.run_head(hidden, token_ids[:, 1 : hidden.shape[1] + 1])
            hidden = torch.cat([hidden, output[:, -1:]], dim=1)
        return self.model.lm_head(hidden[0, -1]).numpy()

    # A pipeline adapter that an earlier test loaded turns gradients off for the whole process.
    @torch.enable_grad()
    def train(self, batches, depth):
        """From a fresh start, and then saves both in the checkpoint."""
        parameters = dict.fromkeys([*self.model.get_decoder().parameters(), *self.head.parameters()])
        for parameter in parameters:
            if parameter.ndim == 2:
                parameter.data *= 0.5
        optimizer = torch.optim.Adam([each.requires_grad_() for each in parameters], lr=1e-2, betas=(0.9, 0.95))
        for index, token_ids in enumerate(batches):
            optimizer.param_groups[0]["lr"] = 1e-2 * min(1, 3 * (1 - index / len(batches)))
            hidden = self.hidden_states(token_ids[:, :-1])
            loss = 0
            for ahead in range(1, depth + 2):
                # The first token does not tell the second.
                logits = self.model.lm_head(hidden[:, 1:])
                loss += torch.nn.functional.cross_entropy(logits.mT, token_ids[:, ahead + 1 :])
                if ahead <= depth:
                    hidden = self.run_head(hidden[:, :-1], token_ids[:, ahead:-1])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        trained = self.model.state_dict()
        for name, tensor in self.head.state_dict().items():
            for own, released in _RELEASED_NAMES.items():
                if name.startswith(own):
                    trained[released + name.removeprefix(own)] = tensor
        checkpoints.edit_tensors(self.folder, lambda tensors: tensors.update({key: trained[key] for key in tensors}))


def add_gguf_head(out, folder, alone=False):
    """An `edit` for `ggufs.write`. The tiny head's layer is block 2 negated, and a file's norms have 1 added."""
    for name, info in list(out.tensors[0].items()):
        if name.startswith("blk.2."):
            negated = 2 - info.tensor if name.endswith("norm.weight") else -info.tensor
            out.add_tensor(name.replace("blk.2.", "blk.4."), negated)
        if alone and name.startswith("blk."):
            del out.tensors[0][name]
    tensors = load_file(folder / "model.safetensors")
    for module, own in _GGUF_NAMES.items():
        values = tensors[f"mtp.{module}.weight"].float().numpy()
        out.add_tensor(f"blk.4.{own}.weight", values + np.float32(module != "fc"))
    out.add_block_count(5)
    out.add_nextn_predict_layers(1)
