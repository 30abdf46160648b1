"""Llama, and Mistral with its window and Mixtral with its experts."""

from tokenmill.models.architecture import Architecture
from tokenmill.models.families.common import plain, with_biases, with_experts, with_windows
from tokenmill.sizing.config import Config


def llama(config: Config) -> Architecture:
    return with_biases(plain(config), config)


def mistral(config: Config) -> Architecture:
    return with_windows(plain(config), config, 4096, lambda _: True)


def mixtral(config: Config) -> Architecture:
    model = plain(config.over({"rms_norm_eps": 1e-5, "rope_theta": 1e6}))
    return with_experts(with_windows(model, config, None, lambda _: True), config)
