"""Memory for packed weights: a file that later starts and other replicas map, or else this process's own."""

import contextlib
import errno
import fcntl
import logging
import mmap
import os
import shutil
import struct
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import BinaryIO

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
_FOOTER = struct.Struct("<II4s")
_MAGIC = b"TMPW"
_ALIGNMENT = 64
_HUGE_PAGE = 2 << 20
_CHECKED_BYTES = 64 << 20
_SPARE_DISK = 1 << 30
_READ_ONLY = 0o444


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

    def check(self) -> None:
        """Raises if the weights are no longer those that were loaded. Only a file's can change."""


class Region(Tally):
    """Lays matrices end to end, so that they share huge pages and one streams into the next."""

    def __init__(self, mapping: mmap.mmap, size: int, filled: bool, on_progress: Progress) -> None:
        """A `mapping` with room to spare is used from its first huge page on."""
        super().__init__()
        whole = np.frombuffer(mapping, np.uint8)
        self._mapping = mapping
        self._skipped = -whole.ctypes.data % _HUGE_PAGE if len(whole) > size else 0
        self.data: NDArray[np.uint8] = whole[self._skipped : self._skipped + size]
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

    @property
    def can_release(self) -> bool:
        return True

    def release(self, start: int, size: int) -> None:
        """Gives back the memory of whole pages that will not be read again."""
        # Locked memory cannot be given back.
        with contextlib.suppress(OSError):
            self._mapping.madvise(mmap.MADV_DONTNEED, self._skipped + start, size)


class _FileRegion(Region):
    """Root can write to a read-only file, and every mapping would see that, so each step checks the file."""

    def __init__(self, file: BinaryIO, path: Path, label: Label, threads: int, on_progress: Progress) -> None:
        """A `label` with no checksum is for a file that has yet to be filled."""
        filled = bool(label.checksum)
        mapping = _map(file.fileno(), label.size, mmap.MAP_SHARED, writable=not filled)
        super().__init__(mapping, label.size, filled, on_progress)
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._path = path
        self._label = label
        self._threads = threads
        self._verified_mtime_ns: int | None = None

    @property
    def can_release(self) -> bool:
        """A file on tmpfs is its pages."""
        device = os.fstat(self._descriptor).st_dev
        number = f"{os.major(device)}:{os.minor(device)}"
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
        return not any(mount.split()[2] == number and " - tmpfs " in mount for mount in mounts)

    def release(self, start: int, size: int) -> None:
        """The page cache goes too, unless another process maps it. Linux would sooner use a remote node than evict."""
        super().release(start, size)
        with contextlib.suppress(OSError):
            # Dirty pages, as after packing, cannot be dropped.
            os.fdatasync(self._descriptor)
            os.posix_fadvise(self._descriptor, start, size, os.POSIX_FADV_DONTNEED)

    def seal(self) -> None:
        """Ends the filled file with its label."""
        self._label = msgspec.structs.replace(self._label, checksum=_checksum(self.data, self._threads))
        text = msgspec.json.encode(self._label)
        with open(self._descriptor, "r+b", closefd=False) as file:
            file.seek(self._label.size)
            file.write(text + _FOOTER.pack(len(text), VERSION, _MAGIC))
        self._verified_mtime_ns = os.fstat(self._descriptor).st_mtime_ns

    def is_intact(self) -> bool:
        """One `fstat`, unless the file's time has moved. A `touch` moves it too, so the checksum then decides."""
        status = os.fstat(self._descriptor)
        # Reading a mapping beyond its file's end would kill the process.
        if status.st_size < self._label.size:
            return False
        if status.st_mtime_ns != self._verified_mtime_ns:
            if _checksum(self.data, self._threads) != self._label.checksum:
                return False
            self._verified_mtime_ns = status.st_mtime_ns
        return True

    def check(self) -> None:
        if not self.is_intact():
            raise CheckpointError(f"{self._path} was changed while in use. Loading the model again will rebuild it.")


def private(size: int, on_progress: Progress) -> Region:
    try:
        mapping = _map(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE, writable=True)
    except OSError:
        raise MemoryError from None
    return Region(mapping, size, False, on_progress)


@contextlib.contextmanager
def cached(label: Label, threads: int, on_progress: Progress) -> Iterator[Region]:
    """A region that was not filled is kept, if the block ends well. A cache that cannot be used is only a warning."""
    key = xxhash.xxh3_128_hexdigest(repr((label.model, label.commit, label.form)).encode())
    path = _folder() / f"{key}.packed"
    unfinished = path.with_suffix(".unfinished")
    region: Region | None
    with contextlib.ExitStack() as stack:
        try:
            region = _open(path, label, threads, on_progress)
            if region is None:
                path.parent.mkdir(0o700, parents=True, exist_ok=True)
                # Replicas that start together wait for one of them to pack.
                fcntl.flock(stack.enter_context(path.with_suffix(".lock").open("a")), fcntl.LOCK_EX)
                region = _open(path, label, threads, on_progress, quietly=True)
            if region is None:
                path.unlink(missing_ok=True)
                stack.callback(unfinished.unlink, missing_ok=True)
                with _create(unfinished, label.size) as file:
                    region = _FileRegion(file, path, label, threads, on_progress)
        except OSError as error:
            stack.close()
            _warn(error)
            region = private(label.size, on_progress)
        yield region
        if isinstance(region, _FileRegion) and not region.filled:
            try:
                region.seal()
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
    if label.size == start and label.checksum:
        return label
    return None


def _open(path: Path, wanted: Label, threads: int, on_progress: Progress, quietly: bool = False) -> Region | None:
    if not path.exists():
        return None
    label = _label(path)
    if label:
        if msgspec.structs.replace(label, checksum="") != wanted:
            return None
        # It may have been replaced or removed since its label was read.
        with contextlib.suppress(FileNotFoundError, ValueError), path.open("rb") as file:
            # A file that was packed or copied with write permission loses it, if it is ours.
            with contextlib.suppress(OSError):
                os.fchmod(file.fileno(), os.fstat(file.fileno()).st_mode & _READ_ONLY)
            region = _FileRegion(file, path, label, threads, on_progress)
            if region.is_intact():
                return region
    if not quietly:
        log.warning("%s is damaged, so the weights are being packed again.", path)
    return None


@contextlib.contextmanager
def _create(path: Path, size: int) -> Iterator[BinaryIO]:
    """The file is read-only from the start, but for this descriptor."""
    path.unlink(missing_ok=True)
    free = shutil.disk_usage(path.parent).free
    if free < size + _SPARE_DISK:
        raise OSError(errno.ENOSPC, f"they take {format_bytes(size)}, and the disk has {format_bytes(free)} free")
    with open(path, "x+b", opener=partial(os.open, mode=_READ_ONLY)) as file:
        # Running out of disk in the middle of a mapped write would kill the process.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        file.truncate(size)
        yield file


def _map(descriptor: int, size: int, flags: int, writable: bool) -> mmap.mmap:
    memory = mmap.mmap(descriptor, size, flags, mmap.PROT_READ | mmap.PROT_WRITE * writable)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _checksum(data: NDArray[np.uint8], threads: int) -> str:
    def digest(start: int) -> bytes:
        # Unlike the one-call functions, `update` releases the GIL.
        part = xxhash.xxh3_128()
        part.update(data[start : start + _CHECKED_BYTES].data)
        return part.digest()

    with ThreadPoolExecutor(threads) as pool:
        return xxhash.xxh3_128_hexdigest(b"".join(pool.map(digest, range(0, len(data), _CHECKED_BYTES))))
