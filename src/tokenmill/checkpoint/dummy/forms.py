"""The form in which a checkpoint would store each matrix, as far as its config tells."""

import re
from fnmatch import fnmatchcase
from typing import NamedTuple

from tokenmill.checkpoint.weights import rename_tensor
from tokenmill.json_config import Config
from tokenmill.models.families import tensor_names_of

_IGNORE_KEYS = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")
# Quantizers leave these alone, unless one is listed by its own name.
_SPARED = re.compile(r"lm_head|.*embed_tokens.*|.*\.(gate|router|shared_expert_gate)")
_FLOAT_TYPES = ("bfloat16", "float16", "float32")


class Form(NamedTuple):
    """As the fields of `Stored`."""

    scheme: str
    origin: str = ""


# Every backend takes FP8 as floats, and then rounds them by their origin.
_FP8 = Form("bfloat16", "FP8")
_NVFP4 = Form("nvfp4", "NVFP4")
_MXFP4 = Form("mxfp4", "MXFP4")


class DeclaredForms:
    def __init__(self, config: Config) -> None:
        self._tensor_names = tensor_names_of(config)
        self._quantization = config.section("quantization_config")
        self._ignored = [str(name) for key in _IGNORE_KEYS for name in self._quantization.items(key)]
        declared = (config.values.get(key) for key in ("dtype", "torch_dtype"))
        self._floats = Form(next((each for each in declared if each in _FLOAT_TYPES), "bfloat16"))

    def __call__(self, module: str) -> Form:
        if not self._quantization.values:
            return self._floats
        names = self._spellings(module)
        if any(_matches(name, pattern) for pattern in self._ignored for name in names):
            return self._floats

        listed = self._quantization.section("quantized_layers")
        if listed.values:
            own = next((layer for layer in listed.values if any(_matches(name, layer) for name in names)), None)
            return _modelopt_form(listed.section(own)) if own else self._floats

        groups = self._quantization.section("config_groups")
        for group in map(groups.section, groups.values):
            targets = [str(target) for target in group.items("targets")]
            is_named = any(_matches(name, target) for target in targets for name in names)
            if is_named or ("Linear" in targets and not _SPARED.fullmatch(module)):
                return _group_form(group.section("weights"))
        if groups.values or _SPARED.fullmatch(module):
            return self._floats
        return self._method_form(module)

    def _spellings(self, module: str) -> set[str]:
        """The names that the checkpoint may have for it. The first expert stands for all."""
        own = rename_tensor(module, self._tensor_names)
        names = {own, own.replace(".experts.", ".experts.0.")}
        prefixes = ("model.", "model.language_model.", "language_model.model.")
        return {name.replace("model.", prefix, 1) for name in names for prefix in prefixes}

    def _method_form(self, module: str) -> Form:
        config = self._quantization
        match config.text("quant_method").lower():
            case "mxfp4":
                return _MXFP4 if ".experts." in module else self._floats
            case "awq" | "gptq" as method:
                return _integers(config.count("bits", 4), config.count("group_size", 128, least=-1), method.upper())
            case method if method.startswith("modelopt"):
                return _modelopt_form(config)
        return _FP8


def _matches(name: str, pattern: str) -> bool:
    """Quantizers write a regular expression, a glob, a module around the matrix, or just the end of its name."""
    if pattern.startswith("re:"):
        try:
            return bool(re.match(pattern.removeprefix("re:"), name))
        except re.error:
            return False
    if "*" in pattern:
        return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
    return f".{pattern}." in f".{name}."


def _modelopt_form(config: Config) -> Form:
    return _NVFP4 if "FP4" in config.text("quant_algo") else _FP8


def _group_form(weights: Config) -> Form:
    bits = weights.count("num_bits", 8)
    group_size = weights.count("group_size", -1, least=-1)
    if weights.text("type", "int") == "int":
        return _integers(bits, group_size, f"{bits}-bit integers")
    if bits == 8:
        return _FP8
    return _MXFP4 if group_size == 32 else _NVFP4


def _integers(bits: int, group_size: int, origin: str) -> Form:
    if bits == 8:
        return Form("int8", origin)
    is_narrow = group_size > 0 and group_size % 128
    return Form("int4_zero" if is_narrow else "int4_zero128", origin)
