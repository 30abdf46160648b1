"""Each weight format's matmul rate on one core, by token count, with its share of the measured limit.

It runs MLPs of SmolLM3-3B's shape, on random bytes that outgrow the caches, and counts the thread's CPU time. The limit
is the slower of reading the weights and of multiplying them with nothing but dot products. Those two are timed by the
clock, so the shares need an idle machine.
"""

import argparse
from statistics import median

import numpy as np

from tokenmill.arrays import Array
from tokenmill.backends.cpu import CpuBackend, instruction_sets, load_kernels, measure_ceilings
from tokenmill.backends.cpu.packing import Scattered, Stack
from tokenmill.backends.cpu.program import CpuProgram
from tokenmill.backends.ops import Linear, Ops, Tensor
from tokenmill.backends.step import Chunk, Sampling
from tokenmill.kv.spec import BLOCK_SIZE
from tokenmill.sizing.limits import Limits
from tokenmill.stored import SCHEMES, Stored

HIDDEN_SIZE = 2048
INNER_SIZE = 11008
MEMORY_BYTES = 256 << 20
# From here on memory is not the limit, so one MLP is enough.
MANY_TOKENS = 32
# By then the timed trial has tried each way of reading.
WARM_UP_STEPS = 4
VERIFIED_TOKENS = 4


def random_memory() -> Array:
    """Every 16 bits are a normal number in each float format, so no scale is slow to multiply by."""
    memory = Scattered().take(MEMORY_BYTES)
    pattern = np.random.default_rng(0).integers(0, 1 << 16, 1 << 19, np.uint16) & 0x87FF | 0x3000
    memory.view(np.uint16).reshape(-1, len(pattern))[:] = pattern
    return memory


class Mlps:
    """As many as the memory holds, up to `max_layers`."""

    def __init__(self, instruction_set: str, scheme: str, memory: Array, max_layers: int) -> None:
        self._kernels = load_kernels(instruction_set)
        self._backend = CpuBackend("none", 1, instruction_set)
        self._scheme = scheme
        self._memory = memory
        self.num_bytes = 0
        self._layers = [self._layer()]
        num_layers = min(max_layers, len(memory) // self.num_bytes)
        self._layers += [self._layer() for _ in range(num_layers - 1)]
        self.macs_per_token = num_layers * 3 * HIDDEN_SIZE * INNER_SIZE

    def _layer(self) -> tuple[Stack, Stack]:
        return self._matrix(INNER_SIZE, HIDDEN_SIZE, gated=True), self._matrix(HIDDEN_SIZE, INNER_SIZE, gated=False)

    def _matrix(self, outputs: int, columns: int, gated: bool) -> Stack:
        kernels = self._kernels
        matrix = kernels.Matrix(kernels.Format[self._scheme], 1, outputs, columns, gated, np.zeros(0, np.float32))
        basis = kernels.Basis([1.0] * columns, False, self._scheme not in ("int4", "int8"))
        matrix.attach(self._memory[self.num_bytes :][: matrix.bytes], basis)
        self.num_bytes += matrix.bytes
        if codebook := SCHEMES[self._scheme].codebook:
            matrix.set_codebook(codebook.entries.ravel().tolist(), codebook.levels.tolist())
        return Stack([matrix], is_activated=gated)

    def compile(self, num_tokens: int) -> CpuProgram:
        rows = np.random.default_rng(1).standard_normal((8, HIDDEN_SIZE), np.float32)
        table = self._backend.matrix(Linear([Stored("", *rows.shape, "float32", lambda at: rows[at])], []))

        def forward(ops: Ops) -> Tensor:
            total = ops.zeros(HIDDEN_SIZE)
            for gate_up, down in self._layers:
                total = ops.add(total, ops.linear(ops.linear(ops.embed(table), gate_up), down))
            return ops.select_logit_rows(total)

        limits = Limits(num_tokens, 1, num_tokens, 1, num_tokens // BLOCK_SIZE + 1)
        program = self._backend.compile(forward, limits)
        program.start_timing()
        return program


def step_seconds(program: CpuProgram, num_tokens: int) -> float:
    blocks = list(range(num_tokens // BLOCK_SIZE + 1))
    program.run([Chunk(0, [1] * num_tokens, num_tokens, 0, num_tokens, 1, blocks, Sampling(temperature=0))])
    return program.native_cpu_seconds


def show_row(scheme: str, memory: Array, options: argparse.Namespace) -> None:
    few = Mlps(options.instruction_set, scheme, memory, max_layers=4)
    many = Mlps(options.instruction_set, scheme, memory, max_layers=1)
    mlps = {count: few if count < MANY_TOKENS else many for count in options.tokens}
    programs = {count: mlps[count].compile(count) for count in options.tokens}
    for count, program in programs.items():
        for _ in range(WARM_UP_STEPS if count < MANY_TOKENS else 1):
            step_seconds(program, count)

    # Counts take turns, so that a slow spell of the machine meets them all.
    rounds = [{count: step_seconds(programs[count], count) for count in programs} for _ in range(options.rounds)]
    ceilings = measure_ceilings(options.instruction_set, 1, MEMORY_BYTES, sustained=True)
    cells = [scheme]
    for count in options.tokens:
        seconds = median(times[count] for times in rounds)
        macs = count * mlps[count].macs_per_token
        limit_seconds = max(mlps[count].num_bytes / ceilings.memory, macs / ceilings.int4)
        cells.append(f"{macs / seconds / 1e9:.0f} ({limit_seconds / seconds:.0%})")
    cells.append(f"{median(times[VERIFIED_TOKENS] / times[1] for times in rounds):.2f}")
    cells += [f"{ceilings.memory / 1e9:.0f}", f"{ceilings.int4 / 1e9:.0f}"]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--instruction-set", choices=instruction_sets(), default=instruction_sets()[0])
    parser.add_argument("--schemes", nargs="+", choices=list(SCHEMES), default=list(SCHEMES), metavar="SCHEME")
    parser.add_argument("--tokens", nargs="+", type=int, default=[2, 8, 16, 384], help="Besides 1 and 4.")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    options.tokens = sorted({1, VERIFIED_TOKENS, *options.tokens})

    print("GMAC/s, and the share of the limit, for each number of tokens.\n")
    titles = ["Format", *map(str, options.tokens), "Time of 4 over 1", "Memory (GB/s)", "Dot products (GMAC/s)"]
    print(f"| {' | '.join(titles)} |\n|---|" + "--:|" * (len(titles) - 1))
    memory = random_memory()
    for scheme in options.schemes:
        show_row(scheme, memory, options)


if __name__ == "__main__":
    main()
