"""gpt-oss: experts with biases and a clipped gate, attention sinks, and a window in every other layer."""

from dataclasses import replace

from tokenmill.backends.ops import Activation
from tokenmill.models.architecture import Architecture
from tokenmill.models.families.common import plain, with_biases, with_experts, with_windows
from tokenmill.sizing.config import Config

_DEFAULTS = {"head_dim": 64, "rms_norm_eps": 1e-5, "rope_theta": 150_000, "attention_bias": True}


def gpt_oss(given: Config) -> Architecture:
    config, every = given.over(_DEFAULTS), given.count("sliding_window_pattern", 2)
    model = with_windows(with_biases(plain(config), config), given, 128, lambda layer: (layer + 1) % every > 0)
    activation = Activation(config.number("swiglu_alpha", 1.702), limit=config.number("swiglu_limit", 7), shift=1)
    return replace(
        with_experts(model, config), activation=activation, mlp_bias=True, sinks=True, interleaved_experts=True
    )
