"""The CPU backend on a large machine: pinned threads, and weights on the NUMA node whose threads read them.

A file's page cache ignores a mapping's memory policy, and every process that maps the file shares it. Weights are
therefore copied to memory of our own. Linux puts such a page on the node of the thread that first writes it, so
placing needs none of the NUMA calls that containers often forbid.
"""

import contextlib
import mmap
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.cpu import CpuBackend
from tokenmill.backends.cpu.packing import Memory, Scattered
from tokenmill.backends.cpu.program import CpuProgram
from tokenmill.backends.ops import Forward
from tokenmill.sizing.limits import Limits
from tokenmill.sizing.topology import UNBOUND, Binding

_PAGE = mmap.PAGESIZE
# Only this much is held twice at any moment.
_WAVE_BYTES = 64 << 20
# A huge page replaces one page of 8-byte table entries. One that is larger than a wave is never used.
_HUGE_PAGE = min(_PAGE * _PAGE // 8, _WAVE_BYTES)
_COPIERS_PER_NODE = 4
_SAMPLED_PAGES = 4096


class Source(Memory, Protocol):
    """Packed weights that lie end to end."""

    data: NDArray[np.uint8]

    def release(self, start: int, size: int) -> None:
        """Gives back the memory of whole pages that will not be read again."""


class NumaBackend(CpuBackend):
    """Until `pin`, it is the plain backend."""

    _binding = UNBOUND

    def pin(self, binding: Binding) -> None:
        """Replaces the threads, before any weights are packed. Raises `OSError` if the system refuses."""
        pool = self._kernels.Pool([binding.num_threads_on(node) for node in binding.nodes])
        for thread, core in enumerate(binding.cores[1:], start=1):
            error = pool.pin(thread, sorted(core.cpus))
            if error:
                raise OSError(error, os.strerror(error))
        # Steps confine the caller and ignore a refusal, so it is asked for here.
        os.sched_setaffinity(0, os.sched_getaffinity(0))
        self._binding = binding
        self._pool = pool
        self._packer.pool = pool

    def place_weights(self, source: Source) -> str:
        """Moves all that has been packed out of `source`. Returns how that went, in words."""
        readers = self.readers_of_pages(source.data)
        source.check()
        placed = _copy_to_nodes(source, readers, self._binding)
        source.check()
        for matrix, memory, basis in self._packer.attached:
            start = memory.ctypes.data - source.data.ctypes.data
            matrix.attach(placed[start : start + len(memory)], basis)
        self._memory = Scattered()
        return self._check_placement(placed, readers)

    def readers_of_pages(self, data: NDArray[np.uint8]) -> NDArray[np.int16]:
        """The node whose threads read each page of the packed weights. A page goes by its first byte."""
        nodes = self._binding.nodes
        readers = np.full(-(-len(data) // _PAGE), nodes[0], np.int16)
        for matrix, memory, _ in self._packer.attached:
            start = memory.ctypes.data - data.ctypes.data
            for index, first, end in matrix.readers(self._pool):
                readers[-(-(start + first) // _PAGE) : -(-(start + end) // _PAGE)] = nodes[index]
        return readers

    def compile(self, forward: Forward, limits: Limits) -> CpuProgram:
        program = super().compile(forward, limits)
        if self._binding.cores:
            # The caller is the pool's first thread. It gets its whole node, or the callers of all engines would meet
            # on one core. It is confined only during a step, since whatever it starts would inherit its mask.
            program.around_step = partial(_confined_to, self._binding.cpus_on(self._binding.nodes[0]))
        return program

    def _check_placement(self, placed: NDArray[np.uint8], readers: NDArray[np.int16]) -> str:
        """A page lands elsewhere if its node is full, or if the process was given a memory policy."""
        pages = np.linspace(0, len(readers) - 1, min(len(readers), _SAMPLED_PAGES), dtype=np.int64)
        found = np.array(self._kernels.nodes_of_pages((placed.ctypes.data + pages * _PAGE).tolist()))
        if found.max() < 0:
            return f"which could not be checked (move_pages: {os.strerror(-found[0])})"
        return f"and {np.mean(found == readers[pages]):.0%} of sampled pages are there"


@contextlib.contextmanager
def _confined_to(cpus: set[int]) -> Iterator[None]:
    """The calling thread. A container's CPUs may have changed since the start, and that must not fail a step."""
    before = os.sched_getaffinity(0)
    try:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, cpus)
        yield
    finally:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, before)


def _copy_to_nodes(source: Source, readers: NDArray[np.int16], binding: Binding) -> NDArray[np.uint8]:
    size = len(source.data)
    try:
        mapping = mmap.mmap(-1, size + 2 * _HUGE_PAGE, mmap.MAP_PRIVATE)
    except OSError:
        raise MemoryError from None
    whole = np.frombuffer(mapping, np.uint8)
    skipped = -whole.ctypes.data % _HUGE_PAGE
    placed = whole[skipped : skipped + size]

    def advise(advice: int, start: int, num_bytes: int) -> None:
        # A kernel may have no huge pages.
        with contextlib.suppress(OSError):
            mapping.madvise(advice, start, num_bytes)

    def copy(node: int, pieces: list[slice]) -> None:
        with _confined_to(binding.cpus_on(node)):
            for piece in pieces:
                np.copyto(placed[piece], source.data[piece])

    def copy_all(copiers: ThreadPoolExecutor, pieces: dict[int, list[slice]]) -> None:
        futures = [
            copiers.submit(copy, node, own[index::_COPIERS_PER_NODE])
            for node, own in pieces.items()
            for index in range(min(len(own), _COPIERS_PER_NODE))
        ]
        for future in futures:
            future.result()

    # A huge page lies on one node, so it is allowed only while pieces that fill one are written. The ban stays
    # afterwards, or the kernel would merge the small pages of different nodes.
    advise(mmap.MADV_NOHUGEPAGE, 0, len(mapping))
    with ThreadPoolExecutor(_COPIERS_PER_NODE * len(binding.nodes)) as copiers:
        for start in range(0, size, _WAVE_BYTES):
            end = min(start + _WAVE_BYTES, size)
            huge, small = _pieces(readers, start, end)
            advise(mmap.MADV_HUGEPAGE, skipped + start, end - start)
            copy_all(copiers, huge)
            advise(mmap.MADV_NOHUGEPAGE, skipped + start, end - start)
            copy_all(copiers, small)
            source.release(start, end - start)
    return placed


def _pieces(readers: NDArray[np.int16], start: int, end: int) -> tuple[dict[int, list[slice]], dict[int, list[slice]]]:
    """Each node's bytes from `start` to `end`: the huge pages that it has to itself, and the rest."""
    huge: dict[int, list[slice]] = {}
    small: dict[int, list[slice]] = {}
    for extent in range(start, end, _HUGE_PAGE):
        nodes = readers[extent // _PAGE : (extent + _HUGE_PAGE) // _PAGE]
        changes = (np.flatnonzero(np.diff(nodes)) + 1).tolist()
        for first, last in zip([0, *changes], [*changes, len(nodes)], strict=True):
            kind = small if changes else huge
            kind.setdefault(int(nodes[first]), []).append(slice(extent + first * _PAGE, extent + last * _PAGE))
    return huge, small
