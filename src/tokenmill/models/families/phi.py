"""Phi-3 and Phi-4. Their fused matrices and partial, two-range rotation need nothing of their own."""

from tokenmill.models.architecture import Architecture
from tokenmill.models.families.common import plain, with_windows
from tokenmill.sizing.config import Config


def phi3(config: Config) -> Architecture:
    scaling = config.section("rope_scaling")
    # Early checkpoints call LongRoPE by another method's name.
    if "long_factor" in scaling:
        config = config.under({"rope_scaling": scaling.values | {"rope_type": "longrope"}})
    return with_windows(plain(config.over({"rms_norm_eps": 1e-5})), config, None, lambda _: True)
