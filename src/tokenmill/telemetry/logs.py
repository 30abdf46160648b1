"""Reads another process's log."""

from pathlib import Path


def last_words(path: Path) -> str:
    """The last line that is not an access log's, which usually says why the process ended."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 4096))
            lines = file.read().decode(errors="replace").splitlines()
    except OSError:
        return ""
    line = next((line for line in reversed(lines) if line.strip() and not line.startswith("{")), "")
    return "".join(each if each.isprintable() else " " for each in line).strip()[:400]
