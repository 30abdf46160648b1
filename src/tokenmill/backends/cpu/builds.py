"""The builds of the native kernels: one module for each vector instruction set."""

import importlib
from types import ModuleType

EXTENDED_BUILDS = {"amx": "avx512", "amx-bf16": "avx512", "i8mm": "neon"}
"""The instruction sets with a matrix extension, and the build that holds each one's kernels."""


def build_of(instruction_set: str) -> str:
    return EXTENDED_BUILDS.get(instruction_set, instruction_set)


def load_kernels(instruction_set: str) -> ModuleType:
    return importlib.import_module(f"{__package__}._{build_of(instruction_set)}")


def instruction_sets() -> list[str]:
    """The builds that this processor can run, fastest first."""
    return list(load_kernels("portable").instruction_sets())
