"""A batch's output file, which is also the only record of what has been done."""

import contextlib
import errno
import fcntl
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from tokenmill.batch.lines import Line
from tokenmill.batch.origin import Origin
from tokenmill.errors import SettingsError, TokenmillError
from tokenmill.files import can_rename_over, overwrite
from tokenmill.protocol.errors import describe

log = logging.getLogger(__name__)

_WAY_OUT = "Nothing was changed; name another output file."
_FILLER = b" This reply is simulated"
_OPENING = b'{"id":"batch_req_'
_SYNC_SECONDS = 1


class _Reply(msgspec.Struct):
    model: str
    system_fingerprint: str | None = None


class _Response(msgspec.Struct):
    body: _Reply


class _Stamp(msgspec.Struct):
    version: int


class _BatchResultLine(msgspec.Struct):
    id: str
    custom_id: str | None
    response: _Response | None
    engine: dict[str, str] | None = None


def _is_torn(data: bytes) -> bool:
    """A kill can cut the last line short, and a power cut can leave zeros for it."""
    return not data.endswith(b"\n") and _OPENING.startswith(data.rstrip(b"\0")[: len(_OPENING)])


def _decode(data: bytes, place: str) -> _BatchResultLine | None:
    """None for a line that is blank or torn."""
    try:
        version = msgspec.json.decode(data, type=_Stamp).version
        if version != 1:
            raise SettingsError(f"{place}: this result has format {version}, but this Tokenmill reads 1. {_WAY_OUT}")
        return msgspec.json.decode(data, type=_BatchResultLine)
    except (msgspec.DecodeError, UnicodeError) as error:
        is_whole = isinstance(error, msgspec.ValidationError)
        if not data.strip() or (_is_torn(data) and not is_whole):
            return None
        raise SettingsError(f"{place}: this is not a result of ours. {_WAY_OUT}") from None


class OutputFile:
    """Keeps the answers of earlier runs. Their errors are dropped, so that those lines are tried again."""

    def __init__(
        self, path: Path, wanted: Container[str], renamed: Mapping[str, str], model: str, origin: Origin
    ) -> None:
        """`renamed` gives today's id for each request that had another in older results."""
        self.done: set[str] = set()
        self._path = path
        self._origin = origin
        self._synced = time.monotonic()
        with self._reporting():
            if path.exists() and not path.is_file():
                raise SettingsError(f"{path} should be a plain file, since a run resumes from it.")
            self._file = self._locked(path.open("a+b"))
            try:
                dropped = self._read(wanted, renamed, model)
                if dropped:
                    self._rewrite(dropped)
            except BaseException:
                self._file.close()
                raise

    def answer(self, line: Line, request_id: str, body: dict[str, Any], num_truncated: int) -> None:
        response = {"status_code": 200, "request_id": request_id, "body": body}
        if num_truncated:
            response["truncated_inputs"] = num_truncated
        self._append(line, response, None)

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

    def _read(self, wanted: Container[str], renamed: Mapping[str, str], model: str) -> set[int]:
        """Returns the numbers of the lines to drop."""
        dropped = set()
        num_older = 0
        data = b"\n"
        number = 0
        self._file.seek(0)
        for number, data in enumerate(self._file, 1):
            place = f"{self._path}, line {number}"
            result = _decode(data, place)
            if result is None or result.response is None:
                dropped.add(number)
                continue
            request_id = renamed.get(result.id, result.id) if result.engine is None else result.id
            if request_id not in wanted:
                reason = f"it answers a request {result.custom_id!r} that the input no longer has in that form"
                raise SettingsError(f"{place}: {reason}. Delete that line, or name another output file.")
            reply = result.response.body
            if reply.model != model:
                raise SettingsError(f"{place}: it is from {reply.model}, not {model}. {_WAY_OUT}")
            difference = self._engine_difference(result.engine, reply, data)
            if difference:
                raise SettingsError(f"{place}: this result is from another engine: {difference}. {_WAY_OUT}")
            if request_id in self.done:
                dropped.add(number)
            self.done.add(request_id)
            num_older += result.engine is None
        if number not in dropped and not data.endswith(b"\n"):
            self._file.write(b"\n")
        if num_older:
            log.warning(
                "%s: %d results are from an older Tokenmill, which did not record their revision or chat template.",
                self._path,
                num_older,
            )
        return dropped

    def _engine_difference(self, facts: dict[str, str] | None, reply: _Reply, data: bytes) -> str | None:
        if facts is not None:
            return self._origin.difference(facts)
        # A reply of the Responses API has no fingerprint, so only its filler can give a simulation away.
        fingerprint = reply.system_fingerprint or ("tokenmill--simulated" if _FILLER in data else None)
        return self._origin.fingerprint_difference(fingerprint) if fingerprint else None

    def _kept(self, dropped: set[int]) -> Iterator[bytes]:
        self._file.seek(0)
        return (data for number, data in enumerate(self._file, 1) if number not in dropped)

    def _rewrite(self, dropped: set[int]) -> None:
        target = self._path.resolve()
        if not (can_rename_over(target) and self._rename_copy_over(target, dropped)):
            overwrite(target, b"".join(self._kept(dropped)))

    def _rename_copy_over(self, target: Path, dropped: set[int]) -> bool:
        """False if the file is mounted, as in a container."""
        descriptor, name = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
        os.close(descriptor)
        copy = self._locked(Path(name).open("a+b"))  # noqa: SIM115
        try:
            copy.writelines(self._kept(dropped))
            copy.flush()
            os.fsync(copy.fileno())
            shutil.copymode(target, name)
            Path(name).replace(target)
        except BaseException as error:
            Path(name).unlink()
            copy.close()
            if isinstance(error, OSError) and error.errno == errno.EBUSY:
                return False
            raise
        self._file.close()
        self._file = copy
        return True

    def _append(self, line: Line, response: object, error: object) -> None:
        result = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error, "version": 1}
        if response:
            result["engine"] = self._origin.facts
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
