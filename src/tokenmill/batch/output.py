"""A batch's output file, which is also the only record of what has been done."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from tokenmill.batch.lines import Line
from tokenmill.errors import SettingsError, TokenmillError
from tokenmill.protocol.errors import describe

_OPENING = b'{"id":"batch_req_'
_SYNC_SECONDS = 1


class _Reply(msgspec.Struct):
    model: str


class _Response(msgspec.Struct):
    body: _Reply


class _Stamp(msgspec.Struct):
    version: int


class _Result(msgspec.Struct):
    id: str
    custom_id: str | None
    response: _Response | None


class OutputFile:
    """Keeps the answers of earlier runs. Their errors are dropped, so that those lines are tried again."""

    def __init__(self, path: Path, wanted: Container[str], model: str) -> None:
        self.done: set[str] = set()
        self._path = path
        self._synced = time.monotonic()
        with self._reporting():
            if path.exists() and not path.is_file():
                raise SettingsError(f"{path} should be a plain file, since a run resumes from it.")
            self._file = self._locked(path.open("a+b"))
            try:
                if dropped := self._read(wanted, model):
                    self._rewrite(dropped)
            except BaseException:
                self._file.close()
                raise

    def answer(self, line: Line, request_id: str, body: dict[str, Any]) -> None:
        self._append(line, {"status_code": 200, "request_id": request_id, "body": body}, None)

    def fail(self, line: Line, error: TokenmillError) -> None:
        fault = describe(error)
        self._append(
            line, None, {"code": fault.code, "message": fault.message, "param": fault.param, "line": line.number}
        )

    def close(self) -> None:
        with self._reporting(), self._file:
            os.fsync(self._file.fileno())

    def _locked(self, file: BinaryIO) -> BinaryIO:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Another run may have replaced the file just before it let go of this one.
            if os.path.samestat(os.fstat(file.fileno()), os.stat(file.name)):  # noqa: PTH116
                return file
        file.close()
        raise SettingsError(f"Another run is writing {self._path}.")

    def _read(self, wanted: Container[str], model: str) -> set[int]:
        """Returns the numbers of the lines to drop."""
        dropped, way_out = set(), "Nothing was changed; name another output file."
        self._file.seek(0)
        for number, data in enumerate(self._file, 1):
            # A kill can cut the last line short, and a power cut can leave zeros for it.
            cut = not data.endswith(b"\n") and _OPENING.startswith(data.rstrip(b"\0")[: len(_OPENING)])
            if cut or not data.strip():
                dropped.add(number)
                continue
            try:
                if (version := msgspec.json.decode(data, type=_Stamp).version) != 1:
                    fault = f"this result has format {version}, but this Tokenmill reads 1"
                    raise SettingsError(f"{self._path}, line {number}: {fault}. {way_out}")
                result = msgspec.json.decode(data, type=_Result)
            except (msgspec.DecodeError, UnicodeError):
                raise SettingsError(f"{self._path}, line {number}: this is not a result of ours. {way_out}") from None
            if result.response is None or result.id in self.done:
                dropped.add(number)
            elif result.id not in wanted:
                reason = f"it answers a request {result.custom_id!r} that the input no longer has in that form"
                raise SettingsError(
                    f"{self._path}, line {number}: {reason}. Delete that line, or name another output file."
                )
            elif (other := result.response.body.model) != model:
                raise SettingsError(f"{self._path}, line {number}: it is from {other}, not {model}. {way_out}")
            else:
                self.done.add(result.id)
                if not data.endswith(b"\n"):
                    self._file.write(b"\n")
        return dropped

    def _rewrite(self, dropped: set[int]) -> None:
        target = self._path.resolve()
        descriptor, name = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
        os.close(descriptor)
        copy = self._locked(Path(name).open("a+b"))  # noqa: SIM115
        try:
            self._file.seek(0)
            copy.writelines(data for number, data in enumerate(self._file, 1) if number not in dropped)
            copy.flush()
            os.fsync(copy.fileno())
            shutil.copymode(target, name)
            Path(name).replace(target)
        except BaseException:
            Path(name).unlink()
            raise
        self._file.close()
        self._file = copy

    def _append(self, line: Line, response: object, error: object) -> None:
        result = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error, "version": 1}
        with self._reporting():
            self._file.write(msgspec.json.encode(result) + b"\n")
            self._file.flush()
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SettingsError(f"Cannot write {self._path}: {error.strerror}. A later run will resume.") from None
