"""Gemma 3: norms around each block, GELU, and windowed layers with a rotation of their own. Text only."""

from dataclasses import replace

from tokenmill.backends.ops import GELU_TANH
from tokenmill.models.architecture import Architecture
from tokenmill.models.families.common import plain, with_biases, with_windows
from tokenmill.models.rope import read_rope
from tokenmill.sizing.config import Config

# Published configs leave out whatever has these values.
_DEFAULTS = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
}


def gemma3(whole: Config) -> Architecture:
    given = whole.section("text_config") if "text_config" in whole else whole
    config = given.over(_DEFAULTS).under({"hidden_act": None})
    for key in ("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention"):
        if config.values.get(key):
            raise config.unsupported(key, "is set, which Gemma 3's own chat models do not do")
    if (activation := config.text("hidden_activation", "gelu_pytorch_tanh")) != "gelu_pytorch_tanh":
        raise config.unsupported("hidden_activation", f"is {activation!r}; supported: gelu_pytorch_tanh")

    ropes, every = config.section("rope_parameters"), config.count("sliding_window_pattern", 6)
    far = ropes.section("full_attention").values | config.section("rope_scaling").values
    model = with_biases(plain(config.under({"rope_scaling": None, "rope_parameters": far})), config)
    model = with_windows(model, given, 4096, lambda layer: (layer + 1) % every > 0)
    near = {"rope_theta": config.number("rope_local_base_freq", 1e4)} | ropes.section("sliding_attention").values
    local = read_rope(config.under({"rope_scaling": near}), model.shape.head_size).rope
    return replace(
        model,
        ropes=tuple(local if window else rope for window, rope in zip(model.windows, model.ropes, strict=True)),
        attention_scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
        embedding_scale=model.shape.hidden**0.5,
        activation=GELU_TANH,
        qk_norm=True,
        norm_offset=1,
        output_norms=True,
    )
