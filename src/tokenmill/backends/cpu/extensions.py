"""Decides which matrices are multiplied on a matrix extension, AMX or i8mm.

Those kernels have never run on hardware, so each is first compared with the vector kernels, and timed beside them.
"""

import logging
import os
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from tokenmill.backends.cpu.builds import EXTENDED_BUILDS, build_of, instruction_sets, load_kernels
from tokenmill.errors import SettingsError
from tokenmill.stored import SCHEMES

log = logging.getLogger(__name__)

AMX_BF16 = "amx-bf16"
"""The one extension that changes output bits. So it is used only on request, and then at every token count."""
DEFAULT_EXTENSIONS = {"avx512": "amx", "neon": "i8mm"}

# The trial splits each batch in two at most, so the last has whole tiles and a short one.
_COMPARED_TOKENS = (1, 7, 37)
_TIMED_TOKENS = (128, 64, 32, 16, 8)
_TIMED_ROUNDS = 5
# As a share of the largest output. Summing the trial's 1,280 float32 products in another order gives about 1e-6.
_BFLOAT16_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Verdict:
    min_tokens: int | None
    """The smallest batch that uses the extension. None if no batch does."""
    agrees: bool = True


def is_present(extension: str) -> bool:
    """Whether the processor has it, and the compiler could build its kernels."""
    if build_of(extension) not in instruction_sets():
        return False
    kernels = load_kernels(extension)
    return hasattr(kernels, "ExtensionTrial") and kernels.processor_has_extension()


def request_permission(extension: str) -> str | None:
    """Each process must ask for itself. Returns the reason for a refusal."""
    error = load_kernels(extension).request_extension()
    if error:
        return f"Linux refused permission to use it ({os.strerror(error)})"
    return None


def why_unusable(extension: str) -> str | None:
    if not is_present(extension):
        return "this processor or this build of the kernels lacks it"
    return request_permission(extension)


def arithmetic_of(instruction_set: str) -> str:
    """A name that instruction sets share if they give the same bits."""
    if instruction_set == AMX_BF16:
        return instruction_set
    return build_of(instruction_set)


def agrees(trial: Any, tolerance: float) -> bool:
    """Whether the extension gives the vector kernels' outputs, and the same bits in any batch."""

    def outputs(tokens: int, use_extension: bool) -> np.ndarray:
        trial.run(tokens, use_extension)
        return np.array(trial.outputs())

    *fewer, most = _COMPARED_TOKENS
    expected = outputs(most, False)
    actual = outputs(most, True)
    if not np.allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max()):
        return False
    batches = [outputs(tokens, True) for tokens in fewer]
    return all(np.array_equal(batch, actual[: len(batch)]) for batch in batches)


def min_faster_tokens(trial: Any) -> int | None:
    """The smallest batch from which on the extension is the faster."""
    found = None
    for tokens in _TIMED_TOKENS:
        # They take turns, and the best round counts, since other work can only add time.
        rounds = [(trial.run(tokens, False), trial.run(tokens, True)) for _ in range(_TIMED_ROUNDS)]
        vector_seconds, extension_seconds = np.min(rounds, axis=0)
        if extension_seconds >= vector_seconds:
            break
        found = tokens
    return found


@cache
def judge(extension: str, scheme: str) -> Verdict:
    kernels = load_kernels(extension)
    trial = kernels.ExtensionTrial(kernels.Format[scheme])
    if scheme == "bfloat16":
        if not agrees(trial, _BFLOAT16_TOLERANCE):
            return Verdict(min_tokens=None, agrees=False)
        return Verdict(min_tokens=1)
    if not agrees(trial, 0):
        return Verdict(min_tokens=None, agrees=False)
    return Verdict(min_tokens=min_faster_tokens(trial))


class ExtensionPlan:
    """One backend's verdicts, each reached when its scheme is first packed."""

    def __init__(self, instruction_set: str) -> None:
        self._extension = instruction_set
        self._verdicts: dict[str, Verdict] = {}
        self._is_usable = instruction_set in EXTENDED_BUILDS
        # This may be another machine than the one that chose the instruction set.
        if self._is_usable and (reason := why_unusable(instruction_set)):
            if instruction_set == AMX_BF16:
                raise SettingsError(f"--instruction-set is {instruction_set}, but {reason}.")
            log.warning("Not using %s: %s", instruction_set, reason)
            self._is_usable = False

    def min_tokens(self, scheme: str) -> int | None:
        changes_bits = scheme == "bfloat16" and self._extension == AMX_BF16
        if not self._is_usable or not (scheme in SCHEMES or changes_bits):
            return None
        verdict = self._verdicts[scheme] = judge(self._extension, scheme)
        if changes_bits and not verdict.agrees:
            # Falling back would give other bits than the fingerprint promises.
            raise SettingsError(
                f"--instruction-set is {AMX_BF16}, but its bfloat16 kernel gives wrong results on this processor. "
                "Leave the flag out."
            )
        return verdict.min_tokens

    def log_verdicts(self) -> None:
        """Reports those reached since the last call."""
        build = build_of(self._extension)
        choices = []
        for scheme, verdict in sorted(self._verdicts.items()):
            if not verdict.agrees:
                log.warning(
                    "The %s kernel for %s weights disagrees with %s's, and is not used", self._extension, scheme, build
                )
            elif verdict.min_tokens is None:
                choices.append(f"{scheme} on {build}, which is faster")
            elif verdict.min_tokens == 1:
                choices.append(f"{scheme} on {self._extension}")
            else:
                choices.append(f"{scheme} on {self._extension} from {verdict.min_tokens} tokens")
        if choices:
            log.info("Matmul: %s", "; ".join(choices))
        self._verdicts.clear()
