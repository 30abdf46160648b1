"""The formats in which GPU engines hold weights."""

from dataclasses import dataclass, replace

from tokenmill.json_config import Config
from tokenmill.models.spec import ModelSpec
from tokenmill.sizing.anatomy import Anatomy


@dataclass(frozen=True)
class Format:
    name: str
    bits: float
    """For one weight, with its share of the scales."""
    arithmetic: str
    """What it multiplies in, on a GPU that can. Others widen it to bf16."""


FORMATS = {
    each.name: each
    for each in (
        Format(name="bf16", bits=16, arithmetic="bf16"),
        Format(name="fp8", bits=8, arithmetic="fp8"),
        Format(name="int8", bits=8, arithmetic="int8"),
        Format(name="int4", bits=4 + 20 / 128, arithmetic="bf16"),
        Format(name="mxfp4", bits=4 + 8 / 32, arithmetic="fp4"),
        Format(name="nvfp4", bits=4 + 8 / 16, arithmetic="fp4"),
    )
}
BF16 = FORMATS["bf16"]


@dataclass(frozen=True)
class Precision:
    """The embedding, the head and any vision tower stay at 16 bits."""

    dense: Format
    experts: Format

    @classmethod
    def of(cls, name: str) -> "Precision":
        return cls(FORMATS[name], FORMATS[name])

    @property
    def name(self) -> str:
        return self.experts.name

    def weight_bytes(self, anatomy: Anatomy) -> int:
        bits: float = 16 * (anatomy.num_table_parameters + anatomy.num_vision_parameters)
        bits += self.dense.bits * anatomy.num_dense_parameters
        bits += self.experts.bits * anatomy.num_routed_parameters
        return int(bits) // 8


def stored_precision(config: Config, model: ModelSpec) -> Precision:
    if "quantization_config" not in config:
        return Precision(BF16, BF16)
    stored = config.section("quantization_config")
    method = stored.text("quant_method").lower()
    name = {"fp8": "fp8", "fbgemm_fp8": "fp8", "mxfp4": "mxfp4"}.get(method, method)
    if method in ("awq", "gptq"):
        name = f"int{stored.count('bits')}"
    elif method == "modelopt":
        name = stored.text("quant_algo").lower()
        if name == "mixed_precision":
            return _mixed_precision(stored.section("quantized_layers"), model)
    elif method == "compressed-tensors":
        groups = stored.section("config_groups")
        weights = groups.section(next(iter(groups.values), "group_0")).section("weights")
        name = f"{weights.text('type')}{weights.count('num_bits')}"
        name = {"float8": "fp8", "float4": "nvfp4"}.get(name, name)
    if name not in FORMATS:
        raise stored.fault("quant_method", f"gives {name} weights, but only the size of {', '.join(FORMATS)} is known")
    spared = [str(module) for key in ("modules_to_not_convert", "ignore") for module in stored.items(key)]
    only_experts = any(module.rstrip(".*").endswith("self_attn") for module in spared)
    return Precision(BF16 if only_experts else FORMATS[name], FORMATS[name])


def _mixed_precision(layers: Config, model: ModelSpec) -> Precision:
    """ModelOpt lists each matrix. Those of one kind of block are taken to be alike."""

    def format_of(word: str) -> Format:
        algorithm = next((layers.section(name).text("quant_algo") for name in layers.values if word in name), "bf16")
        name = algorithm.lower().removeprefix("w4a16_")
        if name not in FORMATS:
            raise layers.fault(word, f"has {name} weights, but only the size of {', '.join(FORMATS)} is known")
        return FORMATS[name]

    feed_forward = format_of("down_proj")
    num_mixer = sum(mixer.num_parameters for mixer in model.mixers)
    num_dense = max(1, Anatomy.of(model).num_dense_parameters)
    bits = (format_of("o_proj").bits * num_mixer + feed_forward.bits * (num_dense - num_mixer)) / num_dense
    return Precision(dense=replace(feed_forward, bits=bits), experts=feed_forward)
