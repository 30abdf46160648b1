"""Reads the parts of a config that many families have."""

from collections.abc import Callable
from dataclasses import replace

from tokenmill.models.architecture import Architecture
from tokenmill.models.rope import read_rope
from tokenmill.sizing.config import Config
from tokenmill.sizing.shape import Shape

_MAX_LAYERS = 1 << 16


def plain(config: Config) -> Architecture:
    """Llama without biases."""
    if config.text("hidden_act", "silu") not in ("silu", "swish"):
        raise config.unsupported("hidden_act", f"is {config.text('hidden_act')!r}; supported: silu")
    shape = Shape.from_config(config)
    if shape.head_size % 16 or shape.head_size > 512:
        raise config.unsupported("head_dim", f"is {shape.head_size}; it must be a multiple of 16, up to 512")
    if shape.layers > _MAX_LAYERS:
        raise config.fault("num_hidden_layers", f"is out of range at {shape.layers}")
    positions = read_rope(config, shape.head_size)
    return Architecture(
        shape=shape,
        context=positions.context,
        ropes=(positions.rope,) * shape.layers,
        long_rope=positions.long_rope,
        windows=(None,) * shape.layers,
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        tied=config.flag("tie_word_embeddings"),
        attention_scale=shape.head_size**-0.5,
    )


def with_biases(model: Architecture, config: Config) -> Architecture:
    bias = config.flag("attention_bias")
    return replace(model, qkv_bias=bias, output_bias=bias, mlp_bias=config.flag("mlp_bias"))


def with_windows(model: Architecture, config: Config, usual: int | None, slides: Callable[[int], bool]) -> Architecture:
    """`slides` picks the layers, unless the config lists them. A null window is none, and an absent one is `usual`."""
    window = config.count("sliding_window", usual) if config.values.get("sliding_window", usual) is not None else None
    layers, kinds = model.shape.layers, config.items("layer_types")
    if kinds and (len(kinds) != layers or any(kind not in ("full_attention", "sliding_attention") for kind in kinds)):
        raise config.fault("layer_types", f"should be full_attention or sliding_attention for {layers} layers")
    sliding = [kind == "sliding_attention" for kind in kinds] or map(slides, range(layers))
    return replace(model, windows=tuple(window if each else None for each in sliding))


def with_experts(model: Architecture, config: Config, width: str = "intermediate_size") -> Architecture:
    count = config.count("num_local_experts" if "num_local_experts" in config else "num_experts")
    if (active := config.count("num_experts_per_tok")) > count:
        raise config.fault("num_experts_per_tok", f"is {active}, but there are {count} experts")
    return replace(
        model, shape=replace(model.shape, experts=count, active_experts=active, expert_width=config.count(width))
    )
