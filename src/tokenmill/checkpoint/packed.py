"""Memory for packed weights: a file that later starts and other replicas map, or else this process's own."""

import contextlib
import errno
import fcntl
import logging
import mmap
import os
import shutil
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenmill.errors import CheckpointError
from tokenmill.files import cache_folder
from tokenmill.sizing.memory import format_bytes
from tokenmill.telemetry.progress import Progress

log = logging.getLogger(__name__)

VERSION = 1
# A file is the weights, a `Label` in JSON, and then the label's length, the version and the magic.
_FOOTER, _MAGIC = struct.Struct("<II4s"), b"TMPW"
_ALIGNMENT, _HUGE_PAGE, _CHECKED_BYTES = 64, 2 << 20, 64 << 20
_SPARE_DISK = 1 << 30


class Label(msgspec.Struct, frozen=True):
    model: str
    commit: str | None
    form: str
    """The precision and the instruction set. A model keeps one file for each."""
    stamp: str
    """A digest of all else that decides the bytes."""
    size: int
    checksum: str = ""


class Tally:
    """Counts what a model would take."""

    filled = True

    def __init__(self) -> None:
        self.used = 0

    def take(self, size: int) -> NDArray[np.uint8] | None:
        self.used += size + -size % _ALIGNMENT
        return None


class Region(Tally):
    """Lays matrices end to end, so that they share huge pages and one streams into the next."""

    def __init__(self, data: NDArray[np.uint8], filled: bool, on_progress: Progress) -> None:
        super().__init__()
        self.data = data
        self.filled = filled
        self._on_progress = on_progress

    def take(self, size: int) -> NDArray[np.uint8]:
        start = self.used
        super().take(size)
        if self.used > len(self.data):
            raise CheckpointError("The model's files changed while they were being read.")
        if not self.filled:
            self._on_progress(start / len(self.data))
        return self.data[start : start + size]


def private(size: int, on_progress: Progress) -> Region:
    try:
        whole = _map(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE, writable=True)
    except OSError:
        raise MemoryError from None
    return Region(whole[-whole.ctypes.data % _HUGE_PAGE :][:size], False, on_progress)


@contextlib.contextmanager
def cached(label: Label, threads: int, on_progress: Progress) -> Iterator[Region]:
    """A region that was not filled is kept, if the block ends well. A cache that cannot be used is only a warning."""
    key = xxhash.xxh3_128_hexdigest(repr((label.model, label.commit, label.form)).encode())
    path = _folder() / f"{key}.packed"
    unfinished = path.with_suffix(".unfinished")
    with contextlib.ExitStack() as stack:
        try:
            if (data := _open(path, label, threads)) is None:
                path.parent.mkdir(0o700, parents=True, exist_ok=True)
                # Replicas that start together wait for one of them to pack.
                fcntl.flock(stack.enter_context(path.with_suffix(".lock").open("a")), fcntl.LOCK_EX)
                data = _open(path, label, threads, quietly=True)
            if not (filled := data is not None):
                path.unlink(missing_ok=True)
                stack.callback(unfinished.unlink, missing_ok=True)
            region = Region(_create(unfinished, label.size) if data is None else data, filled, on_progress)
        except OSError as error:
            stack.close()
            _warn(error)
            region, filled = private(label.size, on_progress), True
        yield region
        if not filled:
            try:
                text = msgspec.json.encode(msgspec.structs.replace(label, checksum=_checksum(region.data, threads)))
                with unfinished.open("r+b") as file:
                    file.seek(label.size)
                    file.write(text + _FOOTER.pack(len(text), VERSION, _MAGIC))
                # There is no need to wait for the disk, since the checksum shows what a power cut left out.
                unfinished.replace(path)
            except OSError as error:
                _warn(error)


def packed_files() -> dict[Path, Label | None]:
    """None for a file that is damaged, unfinished or of another version."""
    return {path: _label(path) for path in sorted(_folder().glob("*")) if path.suffix != ".lock"}


def _folder() -> Path:
    return cache_folder() / "packed"


def _warn(error: OSError) -> None:
    log.warning("Packed weights cannot be kept in %s (%s), so each start packs its own.", _folder(), error.strerror)


def _label(path: Path) -> Label | None:
    try:
        with path.open("rb") as file:
            end = file.seek(-_FOOTER.size, os.SEEK_END)
            length, version, magic = _FOOTER.unpack(file.read())
            if (version, magic) != (VERSION, _MAGIC) or length > 1 << 16:
                return None
            start = file.seek(end - length)
            label = msgspec.json.decode(file.read(length), type=Label)
    except (OSError, ValueError):
        return None
    return label if label.size == start else None


def _open(path: Path, wanted: Label, threads: int, quietly: bool = False) -> NDArray[np.uint8] | None:
    if not path.exists():
        return None
    if label := _label(path):
        if msgspec.structs.replace(label, checksum="") != wanted:
            return None
        # It may have been replaced or removed since its label was read.
        with contextlib.suppress(FileNotFoundError, ValueError), path.open("rb") as file:
            data = _map(file.fileno(), label.size, mmap.MAP_SHARED, writable=False)
            if _checksum(data, threads) == label.checksum:
                return data
    if not quietly:
        log.warning("%s is damaged, so the weights are being packed again.", path)
    return None


def _create(path: Path, size: int) -> NDArray[np.uint8]:
    path.unlink(missing_ok=True)
    if (free := shutil.disk_usage(path.parent).free) < size + _SPARE_DISK:
        raise OSError(errno.ENOSPC, f"they take {format_bytes(size)}, and the disk has {format_bytes(free)} free")
    with path.open("x+b") as file:
        # Running out of disk in the middle of a mapped write would kill the process.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        file.truncate(size)
        return _map(file.fileno(), size, mmap.MAP_SHARED, writable=True)


def _map(descriptor: int, size: int, flags: int, writable: bool) -> NDArray[np.uint8]:
    memory = mmap.mmap(descriptor, size, flags, mmap.PROT_READ | mmap.PROT_WRITE * writable)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def _checksum(data: NDArray[np.uint8], threads: int) -> str:
    def digest(start: int) -> bytes:
        # Unlike the one-call functions, `update` releases the GIL.
        (part := xxhash.xxh3_128()).update(data[start : start + _CHECKED_BYTES].data)
        return part.digest()

    with ThreadPoolExecutor(threads) as pool:
        return xxhash.xxh3_128_hexdigest(b"".join(pool.map(digest, range(0, len(data), _CHECKED_BYTES))))
