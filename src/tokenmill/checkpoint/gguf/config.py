"""States a GGUF file's metadata as transformers' config files would."""

from collections.abc import Callable
from typing import Any

from tokenmill.checkpoint.weights import Entry
from tokenmill.sizing.config import Config

_TYPES = {name: name for name in ("llama", "qwen2", "qwen3", "phi3", "granite", "granitemoe", "smollm3")}
_TYPES |= {"qwen3moe": "qwen3_moe", "gemma3": "gemma3_text", "gpt-oss": "gpt_oss"}
_COUNTS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
_OPTIONAL = {
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "rope_theta": "rope.freq_base",
    "rope_local_base_freq": "rope.freq_base_swa",
    "sliding_window": "attention.sliding_window",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "attention_multiplier": "attention.scale",
    "logits_scaling": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
}
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"} | {
    x: x for x in ("top_k", "top_p", "min_p")
}
_GEMMA_27B_LAYERS = 62

Factors = Callable[[Entry], list[float]]


def model_config(file: Config, entries: dict[str, Entry], factors: Factors) -> dict[str, Any]:
    name = file.text("general.architecture")
    if name not in _TYPES:
        raise file.unsupported("general.architecture", f"is {name!r}; supported: {', '.join(_TYPES)}")
    for key in ("prism.hadamard.version", f"{name}.expert_shared_feed_forward_length"):
        if file.values.get(key):
            raise file.unsupported(key, "is set, which is not supported")
    for key in (f"{name}.{own}" for own in (*_COUNTS.values(), *_OPTIONAL.values())):
        if isinstance(each := file.values.get(key), list):
            if len(set(each)) != 1:
                raise file.unsupported(key, "differs between layers, which is not supported")
            file = file.under({key: each[0]})
    config: dict[str, Any] = {key: file.count(f"{name}.{own}") for key, own in _COUNTS.items()}
    # Zero means unset. A null window is none, where an absent one would be the family's default.
    config |= {key: file.values.get(f"{name}.{own}") or None for key, own in _OPTIONAL.items()}
    width = config["hidden_size"] // config["num_attention_heads"]
    head = file.count(f"{name}.attention.key_length", width or None)
    turned = file.count(f"{name}.rope.dimension_count", head)
    if "token_embd.weight" not in entries:
        raise file.fault("tensor token_embd.weight", "is missing")
    kin = "mixtral" if config["num_local_experts"] else "mistral" if config["sliding_window"] else "llama"
    config |= {
        "model_type": kin if name == "llama" else _TYPES[name],
        "head_dim": head,
        "vocab_size": entries["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in entries,
        "attention_bias": "blk.0.attn_output.bias" in entries,
        "mlp_bias": "blk.0.ffn_down.bias" in entries,
        "partial_rotary_factor": turned / head,
        "rope_scaling": _rope(file, name, entries, factors),
        "norm_topk_prob": True,
        # The file does not hold this, and the largest model is the only one that differs.
        "query_pre_attn_scalar": width if config["num_hidden_layers"] == _GEMMA_27B_LAYERS else head,
    }
    if pattern := file.values.get(f"{name}.attention.sliding_window_pattern"):
        if isinstance(pattern, list):
            config["layer_types"] = ["sliding_attention" if each else "full_attention" for each in pattern]
        else:
            config["sliding_window_pattern"] = pattern
    return config


def _rope(file: Config, name: str, entries: dict[str, Entry], factors: Factors) -> dict[str, Any] | None:
    def given(**keys: str) -> dict[str, Any]:
        found = {key: file.values.get(f"{name}.rope.scaling.{own}") for key, own in keys.items()}
        return {key: value for key, value in found.items() if value}

    rope = given(original_max_position_embeddings="original_context_length")
    if entry := entries.get("rope_freqs.weight"):
        return {"rope_type": "factors", "factors": factors(entry)}
    if lists := {
        f"{x}_factor": factors(e) for x in ("long", "short") if (e := entries.get(f"rope_factors_{x}.weight"))
    }:
        return rope | lists | given(attention_factor="attn_factor") | {"rope_type": "longrope"}
    rope |= given(rope_type="type", factor="factor", beta_fast="yarn_beta_fast", beta_slow="yarn_beta_slow")
    if "factor" not in rope or rope.get("rope_type") == "none":
        return None
    return {"rope_type": "linear", "truncate": name != "gpt-oss"} | rope


def generation_config(file: Config) -> dict[str, Any]:
    found = {key: file.values.get(f"general.sampling.{own}") for own, key in _SAMPLING.items()}
    # They were rounded to 32 bits.
    return {key: round(value, 6) if isinstance(value, float) else value for key, value in found.items()}
