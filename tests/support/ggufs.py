"""Writes a tiny checkpoint as GGUF, with the gguf package's own names, writer and quantizers."""

import json
import re

import gguf
import numpy as np

from support import checkpoints, gemma_ggufs, qwen_ggufs

TYPES = gguf.GGMLQuantizationType
_ARCHITECTURES = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}
_NAMES = {
    "mistral": "llama",
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
    "gpt_oss": "gpt-oss",
    **gemma_ggufs.ARCHITECTURES,
    **qwen_ggufs.ARCHITECTURES,
}
# Where each block has its 16-bit factors.
_HALVES = {
    **dict.fromkeys((TYPES.Q4_K, TYPES.Q5_K), (0, 2)),
    TYPES.Q2_K: (80, 82),
    TYPES.Q3_K: (108,),
    TYPES.Q6_K: (208,),
    **{kind: (0,) for kind in TYPES if kind.name.startswith("IQ") and kind != TYPES.IQ1_M},
}


def blocks_of(values, kind):
    """The package cannot make most types, so those are random bytes with sane factors, which try every bit."""
    if kind not in (*_HALVES, TYPES.IQ1_M, TYPES.NVFP4):
        return gguf.quantize(values, kind)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    rng = np.random.default_rng(values.size)
    blocks = rng.integers(0, 256, (values.size // weights, size), np.uint8)
    for at in _HALVES.get(kind, ()):
        blocks[:, at : at + 2] = rng.uniform(1e-5, 1e-4, (len(blocks), 1)).astype(np.float16).view(np.uint8)
    if kind == TYPES.IQ1_M:
        # The highest nibble of its factor.
        blocks[:, -1] &= 0x1F
    if kind == TYPES.NVFP4:
        blocks[:, :4] %= 24
    return blocks.reshape(*values.shape[:-1], -1)


def _tensors(model, name):
    config = model.config
    for key, tensor in model.state_dict().items():
        values = tensor.float().numpy()
        if key == "lm_head.weight" and config.tie_word_embeddings:
            continue
        if name in ("llama", "granite", "granitemoe", "smollm3") and re.search(r"\.[qk]_proj", key):
            values = values.reshape(-1, 2, config.head_dim // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        if key.endswith("conv.conv.weight"):
            values = values.squeeze(1)
        if name == "gemma3" and "norm" in key:
            values = values + 1
        if not (expert := re.fullmatch(r"(model.layers.\d+).*experts\.(gate_up|down)_proj(_bias)?", key)):
            yield re.sub(r"block_sparse_moe.router", "mlp.gate", key).replace("sinks", "sinks.weight"), values
            continue
        layer, role, bias = expert.groups()
        values = values.swapaxes(1, 2) if name == "gpt-oss" and not bias else values
        halves = (values[:, ::2], values[:, 1::2]) if name == "gpt-oss" else np.split(values, 2, axis=1)
        for own, part in [("down", values)] if role == "down" else zip(("gate", "up"), halves, strict=True):
            yield f"{layer}.mlp.experts.{own}_proj.{'bias' if bias else 'weight'}", part


def _describe(out, model):
    config = model.config

    def given(add, *keys):
        if value := next(filter(None, (getattr(config, key, None) for key in keys)), None):
            add(value)

    out.add_block_count(config.num_hidden_layers)
    out.add_context_length(config.max_position_embeddings)
    out.add_embedding_length(config.hidden_size)
    out.add_head_count(config.num_attention_heads)
    out.add_key_length(config.head_dim)
    if config.model_type == "lfm2":
        out.add_feed_forward_length(model.model.layers[0].feed_forward.w1.out_features)
        out.add_head_count_kv([0 if kind == "conv" else config.num_key_value_heads for kind in config.layer_types])
        out.add_layer_norm_rms_eps(config.norm_eps)
        out.add_shortconv_l_cache(config.conv_L_cache)
    else:
        out.add_feed_forward_length(config.intermediate_size)
        out.add_head_count_kv(config.num_key_value_heads)
        out.add_layer_norm_rms_eps(config.rms_norm_eps)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    out.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "yarn":
        out.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        out.add_rope_scaling_factor(rope["factor"])
        out.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    # The converter itself writes none for Mistral, but a file may have one.
    given(out.add_sliding_window, "sliding_window")
    given(out.add_expert_count, "num_local_experts", "num_experts")
    given(out.add_expert_used_count, "num_experts_per_tok")
    given(out.add_expert_feed_forward_length, "moe_intermediate_size")
    given(out.add_embedding_scale, "embedding_multiplier")
    given(out.add_residual_scale, "residual_multiplier")
    given(out.add_attention_scale, "attention_multiplier")
    given(out.add_logit_scale, "logits_scaling")


def _add_tokenizer(out, folder, size):
    saved = json.loads((folder / "tokenizer.json").read_text())
    tokens = sorted(saved["model"]["vocab"], key=saved["model"]["vocab"].get)
    kinds = [gguf.TokenType.CONTROL if token < 3 else gguf.TokenType.NORMAL for token in range(len(tokens))]
    out.add_token_list(tokens + [f"[PAD{token}]" for token in range(len(tokens), size)])
    out.add_token_types(kinds + [gguf.TokenType.UNUSED] * (size - len(tokens)))
    if saved["model"]["byte_fallback"]:
        out.add_tokenizer_model("llama")
        out.add_token_scores([-float(token) for token in range(size)])
    else:
        out.add_tokenizer_model("gpt2")
        out.add_tokenizer_pre("gpt-2")
        out.add_token_merges([" ".join(pair) for pair in saved["model"]["merges"]])
    out.add_bos_token_id(0)
    out.add_eos_token_id(1)
    out.add_add_bos_token(True)
    out.add_chat_template(json.loads((folder / "tokenizer_config.json").read_text())["chat_template"])


def write(folder, path, kind=TYPES.F32, edit=lambda out: None, **options):
    """`kind` may be a function of a matrix's name. Returns what the package reads each tensor as."""
    model = checkpoints.load(folder)
    name = _NAMES.get(model.config.model_type, model.config.model_type)
    out, read = gguf.GGUFWriter(path, name, **options), {}
    if model.config.model_type in qwen_ggufs.ARCHITECTURES:
        qwen_ggufs.describe(out, model)
        tensors = qwen_ggufs.tensors(model)
    elif model.config.model_type in gemma_ggufs.ARCHITECTURES:
        gemma_ggufs.describe(out, model)
        tensors = gemma_ggufs.tensors(model)
    else:
        _describe(out, model)
        tensors = _tensors(model, name)
    config = model.config.get_text_config()
    _add_tokenizer(out, folder, config.vocab_size)
    names = gguf.get_tensor_name_map(_ARCHITECTURES[name], config.num_hidden_layers)
    for key, values in tensors:
        own = names.get_name(key, try_suffixes=(".weight", ".bias", ".scale"))
        plain = values.ndim == 1 or key.endswith("bias") or re.search("gate_inp|shortconv.conv|conv1d", own)
        wanted = TYPES.F32 if plain else kind(own) if callable(kind) else kind
        out.add_tensor(own, blocks := blocks_of(np.ascontiguousarray(values), wanted), raw_dtype=wanted)
        read[key] = gguf.dequantize(blocks, wanted)
    edit(out)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return read
