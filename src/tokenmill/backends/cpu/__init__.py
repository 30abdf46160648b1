"""The CPU backend: packed weights and native kernels."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import astuple

from tokenmill.arrays import Array, to_float32
from tokenmill.backends.cache_map import CacheMap
from tokenmill.backends.cpu import extensions
from tokenmill.backends.cpu.builds import EXTENDED_BUILDS
from tokenmill.backends.cpu.builds import instruction_sets as instruction_sets
from tokenmill.backends.cpu.builds import load_kernels as load_kernels
from tokenmill.backends.cpu.packing import Memory, NativeNorm, Packer, Scattered, Stack
from tokenmill.backends.cpu.program import CpuProgram, allocate_cache
from tokenmill.backends.cpu.tables import MappedTable
from tokenmill.backends.ops import EncoderBackend, Forward, Linear, UngatedActivation
from tokenmill.backends.precision import Patterns, Precision, Precisions, unrounded
from tokenmill.backends.tracing import together
from tokenmill.errors import SettingsError
from tokenmill.models.spec import SILU, Activation
from tokenmill.settings import KvDtype
from tokenmill.sizing.limits import Limits
from tokenmill.sizing.parallel import GROUP
from tokenmill.telemetry.profile import Ceilings

log = logging.getLogger(__name__)


def choose_instruction_set(wanted: str) -> str:
    usable = instruction_sets()
    if wanted == "auto":
        return _with_extension(usable[0])
    if wanted in EXTENDED_BUILDS:
        if reason := extensions.why_unusable(wanted):
            raise SettingsError(f"--instruction-set is {wanted}, but {reason}.")
        return wanted
    if wanted not in usable:
        raise SettingsError(f"--instruction-set is {wanted}, but this processor runs only {', '.join(usable)}.")
    return wanted


def _with_extension(build: str) -> str:
    extension = extensions.DEFAULT_EXTENSIONS.get(build)
    if not extension or not extensions.is_present(extension):
        return build
    if reason := extensions.request_permission(extension):
        log.warning("Not using %s: %s", extension, reason)
        return build
    return extension


def measure_ceilings(instruction_set: str, threads: int, test_bytes: int, sustained: bool = False) -> Ceilings:
    """Memory's rate is its best in a burst, unless `sustained`."""
    kernels = load_kernels(instruction_set)
    return Ceilings(*kernels.ceilings(kernels.Pool(threads), test_bytes, sustained))


class CpuBackend(EncoderBackend[Stack, NativeNorm]):
    def __init__(
        self,
        precision: Precision,
        threads: int,
        instruction_set: str,
        kv_dtype: KvDtype = "float16",
        patterns: Patterns = (),
        memory: Memory | None = None,
        check_files: Callable[[], None] = lambda: None,
    ) -> None:
        """`check_files` raises if the checkpoint has changed. Only a model with a `lookup_table` calls it."""
        self._check_files = check_files
        self.instruction_set = instruction_set
        self.precisions = Precisions(precision, patterns)
        self._kv_dtype = kv_dtype
        self._kernels = load_kernels(instruction_set)
        self._pool = self._kernels.Pool(threads)
        self._memory = memory or Scattered()
        self._extension_plan = extensions.ExtensionPlan(instruction_set)
        self._packer = Packer(self._kernels, self._pool, self._memory, self._extension_plan)

    @property
    def packer(self) -> Packer:
        return self._packer

    def matrix(self, weights: Linear, name: str = "", sensitive: bool = False) -> Stack:
        # Each scheme's outputs must start on a whole group.
        may_differ = all(part.rows % GROUP == 0 for part in weights.parts[:-1])
        return self._packer.pack([weights], self.precisions.choose([weights.parts], sensitive, may_differ), name, None)

    def lookup_table(self, weights: Linear, name: str = "") -> Stack:
        [stored] = weights.parts
        return MappedTable(segments=[], is_activated=False, stored=stored, check_files=self._check_files)

    def gated_matrix(self, gate_up: Linear, activation: Activation = SILU, name: str = "") -> Stack:
        return self._alike([gate_up], name, activation)

    def expert_matrices(
        self, router: Linear, gate_ups: Sequence[Linear], downs: Sequence[Linear], activation: Activation
    ) -> tuple[Stack, Stack, Stack]:
        scores = self._packer.pack([router], [unrounded(router.parts)], "router", None)
        return scores, self._alike(gate_ups, "experts' gate and up", activation), self._alike(downs, "experts' down")

    def norm(self, weight: Array, epsilon: float) -> NativeNorm:
        return self._kernels.Norm(to_float32(weight).tolist(), epsilon, [])

    def activated_matrix(self, weights: Linear, activation: UngatedActivation, name: str = "") -> Stack:
        stack = self._alike([weights], name)
        stack.first.ungated_activation = self._kernels.UngatedActivation(*astuple(activation))
        return Stack(stack.segments, is_activated=True)

    def layer_norm(self, weight: Array, bias: Array, epsilon: float) -> NativeNorm:
        return self._kernels.Norm(to_float32(weight).tolist(), epsilon, to_float32(bias).tolist())

    def compile(self, forward: Forward, limits: Limits) -> CpuProgram:
        return self.compile_together([forward], limits)[0]

    def compile_together(
        self, forwards: Sequence[Forward], limits: Limits, other_memories: Sequence[Memory] = ()
    ) -> list[CpuProgram]:
        """Programs that share one cache and these threads. `other_memories` hold what other backends packed."""
        self._extension_plan.log_verdicts()
        cache_map = CacheMap(together(forwards), limits, self._kv_dtype)
        cache = allocate_cache(self._kernels, cache_map, self._kv_dtype)
        memories = [self._memory, *other_memories]
        return [CpuProgram(self._kernels, self._pool, memories, each, limits, cache_map, cache) for each in forwards]

    def _alike(self, copies: Sequence[Linear], name: str, activation: Activation | None = None) -> Stack:
        is_gated = activation is not None
        schemes = self.precisions.choose([copy.parts for copy in copies], sensitive=False, may_differ=is_gated)
        return self._packer.pack(copies, schemes, name, activation)
