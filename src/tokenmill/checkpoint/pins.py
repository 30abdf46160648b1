"""The commit that `tokenmill pull` chose for each Hub model. Other tools move the Hub cache's own references."""

from pathlib import Path
from urllib.parse import quote, unquote

import msgspec

from tokenmill.checkpoint.names import canonical
from tokenmill.errors import CheckpointError
from tokenmill.files import cache_folder, write_whole


class _Pin(msgspec.Struct):
    version: int
    commit: str


def pinned(model: str) -> str | None:
    try:
        pin = msgspec.json.decode(_path(model).read_bytes(), type=_Pin)
    except msgspec.DecodeError:
        pin = _Pin(0, "")
    except OSError:
        return None
    if pin.version != 1:
        raise CheckpointError(f"{_path(model)} is damaged or too new. Run `tokenmill pull {model}` again.")
    return pin.commit


def pin(model: str, commit: str) -> None:
    path = _path(model)
    try:
        write_whole(path, msgspec.json.encode(_Pin(1, commit)))
    except OSError as error:
        raise CheckpointError(f"Cannot pin {model} in {path.parent}: {error.strerror}.") from None


def unpin(model: str) -> None:
    _path(model).unlink(missing_ok=True)


def pinned_models() -> list[str]:
    return sorted(unquote(path.stem) for path in (cache_folder() / "pins").glob("*.json"))


def _path(model: str) -> Path:
    return cache_folder() / "pins" / f"{quote(canonical(model), safe='')}.json"
