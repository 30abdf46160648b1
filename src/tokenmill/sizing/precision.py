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
# The target that stands for every matrix.
_ALL = "Linear"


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
    names = _names_by_target(stored)

    def format_of(*words: str) -> Format:
        """Matrices of one kind of block are taken to be alike."""
        name = next((name for target, name in names.items() if any(word in target for word in words)), None)
        name = name or names.get(_ALL, "bf16")
        if name not in FORMATS:
            reason = f"gives {name} weights, but only the size of {', '.join(FORMATS)} is known"
            raise stored.fault("quant_method", reason)
        return FORMATS[name]

    mixer = format_of("self_attn", "o_proj")
    feed_forward = format_of("down_proj", "experts", "mlp")
    spared = [str(module) for key in ("modules_to_not_convert", "ignore") for module in stored.items(key)]
    if any(module.rstrip(".*").endswith("self_attn") for module in spared):
        if model.moes:
            return Precision(dense=BF16, experts=feed_forward)
        mixer = BF16
    if mixer == feed_forward:
        return Precision(dense=mixer, experts=feed_forward)
    num_mixer = sum(each.num_parameters for each in model.mixers)
    num_dense = max(1, Anatomy.of(model).num_dense_parameters)
    bits = (mixer.bits * num_mixer + feed_forward.bits * (num_dense - num_mixer)) / num_dense
    return Precision(dense=replace(feed_forward, bits=bits), experts=feed_forward)


def _names_by_target(stored: Config) -> dict[str, str]:
    """The name of a format, for each matrix or pattern that the config lists, or for `_ALL`."""
    method = stored.text("quant_method").lower()
    if method in ("awq", "gptq"):
        return {_ALL: f"int{stored.count('bits')}"}
    if method.startswith("modelopt"):
        layers = stored.section("quantized_layers")
        sections = {target: layers.section(target) for target in layers.values} or {_ALL: stored}
        return {target: each.text("quant_algo").lower().removeprefix("w4a16_") for target, each in sections.items()}
    if method != "compressed-tensors":
        return {_ALL: method.removeprefix("fbgemm_")}

    groups = stored.section("config_groups")
    names: dict[str, str] = {}
    for group in map(groups.section, groups.values or ["group_0"]):
        weights = group.section("weights")
        name = f"{weights.text('type')}{weights.count('num_bits')}"
        name = {"float8": "fp8", "float4": "nvfp4"}.get(name, name)
        names |= dict.fromkeys(map(str, group.items("targets")), name)
        names.setdefault(_ALL, name)
    return names
