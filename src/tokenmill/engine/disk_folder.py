"""Who may use the disk tier's folder, and which engine its blocks belong to."""

import fcntl
import os
from importlib.metadata import version
from pathlib import Path

import xxhash

from tokenmill.checkpoint import open_checkpoint
from tokenmill.engine.disk import VERSION, footprint
from tokenmill.engine.loading import kernel_file
from tokenmill.engine.messages import Spec
from tokenmill.errors import SettingsError
from tokenmill.sizing.memory import format_bytes


class DiskFolder:
    """Private to this user, and held by one process at a time, since each keeps to the size cap by itself."""

    def __init__(self, path: Path, capacity: int, block_bytes: int) -> None:
        if capacity < footprint(block_bytes):
            raise SettingsError(
                f"--kv-disk-bytes must hold at least one block of {format_bytes(footprint(block_bytes))}."
            )
        self.path = path.absolute() / f"blocks-v{VERSION}"
        self._descriptor: int | None = None
        try:
            path.mkdir(0o700, parents=True, exist_ok=True)
            self.path.mkdir(0o700, exist_ok=True)
            self._descriptor = os.open(self.path, os.O_DIRECTORY | os.O_NOFOLLOW)
            if os.fstat(self._descriptor).st_uid != os.geteuid():
                raise SettingsError(f"{self.path} belongs to another user, who could read and alter the cache.")
            os.fchmod(self._descriptor, 0o700)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SettingsError(f"--kv-disk-path {path} is in use by another engine. Give each its own.") from None
        except OSError as error:
            reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise SettingsError(f"Cannot use --kv-disk-path {path}: {reason}.") from None

    def release(self) -> None:
        if (descriptor := getattr(self, "_descriptor", None)) is not None:
            self._descriptor = None
            os.close(descriptor)

    __del__ = release


def identity(spec: Spec) -> str:
    """A digest of the files that decide what a block holds. Names and times would not tell two fine-tunes apart."""
    checkpoint, buffer = open_checkpoint(Path(spec.model.path)), bytearray(1 << 20)
    paging, split = spec.limits.paging, spec.parallel and spec.parallel.split
    # Stages' parts of a block, laid end to end, are one engine's block, unless heads or layers are dealt out.
    layout = split if split and (split.ways > 1 or paging.places) else None
    facts = checkpoint.config.values, paging, layout, spec.torch and version("torch")
    digest = xxhash.xxh3_128(repr(facts).encode(errors="replace"))
    for path in [*([] if spec.torch else [kernel_file(spec.instruction_set)]), *checkpoint.weight_files()]:
        with path.open("rb", buffering=0) as file:
            while size := file.readinto(buffer):
                digest.update(memoryview(buffer)[:size])
    return digest.hexdigest()
