"""States a GGUF file's metadata as transformers' config files would."""

from collections.abc import Callable
from typing import Any

from tokenmill.checkpoint.gguf.keys import check_keys
from tokenmill.checkpoint.weights import Entry
from tokenmill.json_config import Config
from tokenmill.models.families import GGUF_ARCHITECTURES
from tokenmill.models.families.gguf import GgufContents, GgufFormat

# Each of these maps GGUF's name to transformers'.
_REQUIRED_KEYS = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "context_length": "max_position_embeddings",
}
_OPTIONAL_KEYS = {
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
}
_SAMPLING_KEYS = {
    "temp": "temperature",
    "penalty_repeat": "repetition_penalty",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
}
ROPE_TENSORS = {
    "rope_freqs.weight": "factors",
    "rope_factors_long.weight": "long_factor",
    "rope_factors_short.weight": "short_factor",
}
# llama.cpp's, whatever the family's is in transformers.
_DEFAULT_ROPE_THETA = 10_000

ReadFactors = Callable[[Entry], list[float]]


def format_of(file: Config) -> tuple[str, GgufFormat]:
    """The file's model_type, and how that family is stored."""
    architecture = file.text("general.architecture")
    if architecture not in GGUF_ARCHITECTURES:
        reason = f"is {architecture!r}; supported: {', '.join(GGUF_ARCHITECTURES)}"
        raise file.unsupported("general.architecture", reason)
    return GGUF_ARCHITECTURES[architecture]


def model_config(file: Config, entries: dict[str, Entry], read_factors: ReadFactors) -> dict[str, Any]:
    model_type, gguf = format_of(file)
    required_keys = {key: name for key, name in _REQUIRED_KEYS.items() if key not in gguf.keys}
    optional_keys = {key: name for key, name in {**_OPTIONAL_KEYS, **gguf.keys}.items() if name}
    metadata = _one_value_for_all_layers(file.prefixed(f"{gguf.architecture}."), [*required_keys, *optional_keys])

    config: dict[str, Any] = {name: metadata.count(key) for key, name in required_keys.items()}
    # Zero means unset. A null window is none, where an absent one would be the family's default.
    config |= {name: metadata.values.get(key) or None for key, name in optional_keys.items()}
    head_size = metadata.count("attention.key_length", config["hidden_size"] // config["num_attention_heads"] or None)

    if file.values.get("prism.hadamard.version"):
        raise file.unsupported("prism.hadamard.version", "is set, which is not supported")
    check_keys(metadata, [*_REQUIRED_KEYS, *_OPTIONAL_KEYS, *gguf.keys], head_size)
    if not metadata.flag("attention.causal", True):
        raise metadata.unsupported("attention.causal", "is false, and a decoder that looks ahead is not supported")
    if "token_embd.weight" not in entries:
        raise file.fault("tensor token_embd.weight", "is missing")

    original_context = metadata.values.get("rope.scaling.original_context_length")
    config |= {
        "model_type": model_type,
        "head_dim": head_size,
        "vocab_size": entries["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in entries,
        "attention_bias": any(name.endswith(".attn_output.bias") for name in entries),
        "mlp_bias": "blk.0.ffn_down.bias" in entries,
        "partial_rotary_factor": metadata.count("rope.dimension_count", head_size) / head_size,
        "rope_theta": config["rope_theta"] or _DEFAULT_ROPE_THETA,
        "rope_scaling": _rope_scaling(metadata, gguf, entries, read_factors),
        "original_max_position_embeddings": original_context or config["max_position_embeddings"],
    }
    if gguf.complete_config:
        config |= gguf.complete_config(GgufContents(metadata=metadata, tensor_names=entries.keys(), config=config))
    return config


def _one_value_for_all_layers(metadata: Config, keys: list[str]) -> Config:
    for key in keys:
        values = metadata.values.get(key)
        if isinstance(values, list):
            if len(set(values)) != 1:
                raise metadata.unsupported(key, "differs between layers, which is not supported")
            metadata = metadata.under({key: values[0]})
    return metadata


def _rope_scaling(
    metadata: Config, gguf: GgufFormat, entries: dict[str, Entry], read_factors: ReadFactors
) -> dict[str, Any]:
    scaling = metadata.prefixed("rope.scaling.")

    def given(**keys: str) -> dict[str, Any]:
        return {name: scaling.values[key] for name, key in keys.items() if scaling.values.get(key)}

    rope_type = scaling.text("type", "linear")
    # Early files have the factor under another name.
    factor = scaling.values.get("factor") or metadata.values.get("rope.scale_linear") or 1
    is_scaled = factor != 1 and rope_type != "none"
    original = given(original_max_position_embeddings="original_context_length")
    factors = {name: read_factors(entries[tensor]) for tensor, name in ROPE_TENSORS.items() if tensor in entries}

    if factors and is_scaled:
        raise scaling.unsupported("factor", "is set beside a tensor of factors, which is not supported")
    if "long_factor" in factors or "short_factor" in factors:
        return {"rope_type": "longrope"} | original | factors | given(attention_factor="attn_factor")
    if scaling.values.get("attn_factor", 1) != 1:
        raise scaling.unsupported("attn_factor", "is set without LongRoPE, which is not supported")
    if factors:
        return {"rope_type": "factors"} | factors
    if rope_type == "longrope":
        raise scaling.fault("type", "is longrope, but the file has no tensors of factors")
    if not is_scaled:
        return {"rope_type": "default"}
    truncate = scaling.flag("yarn_truncate", gguf.truncates_yarn)
    betas = given(beta_fast="yarn_beta_fast", beta_slow="yarn_beta_slow")
    return {"rope_type": rope_type, "factor": factor, "truncate": truncate} | original | betas


def generation_config(file: Config) -> dict[str, Any]:
    config = {"suppress_tokens": file.values.get("tokenizer.ggml.suppress_tokens")}
    for key, name in _SAMPLING_KEYS.items():
        value = file.values.get(f"general.sampling.{key}")
        # They were rounded to 32 bits.
        config[name] = round(value, 6) if isinstance(value, float) else value
    return config
