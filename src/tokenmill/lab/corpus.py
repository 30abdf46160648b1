"""The text on which models are scored."""

from pathlib import Path

from tokenmill.errors import SettingsError


def default_text() -> str:
    """Python's own help topics: English and code that every installation has."""
    from pydoc_data.topics import topics

    return "\n".join(topics.values())


def read_text(path: Path, characters: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(characters)
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise SettingsError(f"{path} is not UTF-8 text.")
    return text
