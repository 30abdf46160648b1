"""Qwen2 has biases on queries, keys and values. Qwen3 has norms on queries and keys instead."""

from dataclasses import replace

from tokenmill.models.architecture import Architecture
from tokenmill.models.families.common import plain, with_biases, with_experts, with_windows
from tokenmill.sizing.config import Config


def qwen2(config: Config) -> Architecture:
    return replace(_windowed(plain(config), config, config.count("max_window_layers", 28, least=0)), qkv_bias=True)


def qwen3(config: Config) -> Architecture:
    model = _normed(plain(config.over({"head_dim": 128})), config)
    return _windowed(model, config, config.count("max_window_layers", 28, least=0))


def qwen3_moe(config: Config) -> Architecture:
    model = with_experts(_windowed(_normed(plain(config), config), config, 0), config, "moe_intermediate_size")
    every, listed = config.count("decoder_sparse_step", 1), config.items("mlp_only_layers")
    dense = tuple(layer for layer in range(model.shape.layers) if layer in listed or (layer + 1) % every)
    shape = replace(model.shape, dense_layers=dense)
    return replace(model, shape=shape, normalized_experts=config.flag("norm_topk_prob"))


def _normed(model: Architecture, config: Config) -> Architecture:
    return replace(with_biases(model, config), mlp_bias=False, qk_norm=True)


def _windowed(model: Architecture, config: Config, first: int) -> Architecture:
    return (
        with_windows(model, config, 4096, lambda layer: layer >= first) if config.flag("use_sliding_window") else model
    )
