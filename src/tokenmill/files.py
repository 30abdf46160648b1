"""Where Tokenmill keeps its own files, and how it replaces one."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def cache_folder() -> Path:
    """For what can be made again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tokenmill"


def state_folder() -> Path:
    """For what cannot."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "tokenmill"


@contextlib.contextmanager
def _replacing(path: Path, mode: int) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{os.urandom(8).hex()}.unfinished")
    try:
        with os.fdopen(os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            yield file
        try:
            unfinished.replace(path)
        except OSError as error:
            # A file that is mounted into a container can only be written over.
            if error.errno != errno.EBUSY:
                raise
            shutil.copyfile(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)


def write_whole(path: Path, data: bytes, durable: bool = False, mode: int = 0o666) -> None:
    """Makes its folder too. Another process reads the old file or the new one, never a part."""
    with _replacing(path, mode) as file:
        file.write(data)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def open_whole(path: Path) -> contextlib.AbstractContextManager[BinaryIO]:
    """As `write_whole` where it can be, for a name that a user gave, which may be a link, a pipe or a device."""
    target = Path(os.path.realpath(path))
    if not path.exists():
        return _replacing(target, 0o666)
    # /dev/stdout can lead to a plain file, which its other writers must not lose.
    is_stream = not path.is_file() or str(path.absolute().parent) in ("/dev", "/dev/fd", "/proc/self/fd")
    if is_stream or path.stat().st_uid != os.geteuid() or not all(os.access(p, os.W_OK) for p in (path, target.parent)):
        return path.open("wb")
    return _replacing(target, path.stat().st_mode & 0o777)
