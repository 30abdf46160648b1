"""Turns a Hub id, a folder or a GGUF file into local files."""

from pathlib import Path

from tokenmill.checkpoint.base import CONFIG, Checkpoint
from tokenmill.checkpoint.folder import CARD, INDEX_FILE, Folder
from tokenmill.checkpoint.gguf import SPLIT, Gguf, read_file
from tokenmill.checkpoint.hub import Repository
from tokenmill.checkpoint.names import tag_of
from tokenmill.checkpoint.pins import pinned
from tokenmill.errors import CheckpointError

SMALL_FILES = [
    CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    INDEX_FILE,
]


class Source:
    """Reads all but the weights at once, so that an unsupported model is refused before they download."""

    def __init__(
        self, model: str, revision: str | None, small_files: list[str] = SMALL_FILES, refresh: bool = False
    ) -> None:
        self.name = model
        self._hub: Repository | None = None
        self.checkpoint: Checkpoint
        path = Path(model).expanduser()
        if path.exists() and revision:
            raise CheckpointError(f"{model} is on this machine, and --revision applies only to a Hub id.")
        if path.exists():
            self.name = str(path.absolute())
            self.folder = path.absolute() if path.is_dir() else path.absolute().parent
            self.checkpoint = Folder(self.folder) if path.is_dir() else Gguf.open(path.absolute())
        elif model.startswith(("/", ".", "~")) or (path.suffix == ".gguf" and ":" not in model):
            raise CheckpointError(f"There is no {'file' if path.suffix == '.gguf' else 'folder'} {model}.")
        else:
            name, colon, tag = model.partition(":")
            self._hub = Repository(name, revision or (None if refresh else pinned(model)), refresh)
            self.folder = self._hub.snapshot([CARD] if colon else small_files)
            self.checkpoint = Gguf(self.folder / self._choose(tag), self._read) if colon else Folder(self.folder)
        if isinstance(self.checkpoint, Folder) and not (self.folder / CONFIG).exists() and (files := self._ggufs()):
            example = f"{model}:{tag_of(files[0])}" if self._hub else self.folder / files[0]
            choices = ", ".join(map(tag_of, files) if self._hub else files)
            raise CheckpointError(f"{model} holds GGUF files: {choices}. Name one, as in {example}.")

    @property
    def commit(self) -> str | None:
        return self._hub.revision if self._hub else None

    def fetch_weights(self) -> None:
        if self._hub and not all(path.exists() for path in self.checkpoint.weight_files()):
            self._hub.snapshot(self._weight_names())

    def weight_bytes(self) -> int | None:
        """Fetched or not. None unless each file's size is known."""
        names = self._weight_names()
        sizes = {name: (self.folder / name).stat().st_size for name in names if (self.folder / name).is_file()}
        if len(sizes) < len(names) and self._hub:
            sizes = {name: size for name, size in (self._hub.files() or {}).items() if name in names}
        return sum(sizes.values()) if len(sizes) == len(names) else None

    def _weight_names(self) -> list[str]:
        return [path.relative_to(self.folder).as_posix() for path in self.checkpoint.weight_files()]

    def _ggufs(self) -> list[str]:
        """The first file of each model. Projectors for images lie beside them."""
        listed = self._hub.files() if self._hub else None
        names = listed or [path.relative_to(self.folder).as_posix() for path in self.folder.glob("**/*.gguf")]
        firsts = (name for name in names if not (match := SPLIT.search(name)) or int(match[1]) == 1)
        return sorted(name for name in firsts if name.endswith(".gguf") and "mmproj" not in name.lower())

    def _choose(self, tag: str) -> str:
        files = self._ggufs()
        found = [name for name in files if tag.upper() in (name.upper(), tag_of(name).upper())]
        if len(found) > 1:
            raise CheckpointError(f"{self.name} could be {' or '.join(found)}. Put the file's name after the colon.")
        if not found:
            held = f"It has {', '.join(map(tag_of, files))}" if files else "It has no GGUF files"
            raise CheckpointError(f"There is no {tag!r} in {self.name.partition(':')[0]}. {held}.")
        return found[0]

    def _read(self, path: Path, offset: int, size: int) -> bytes:
        if path.exists() or not self._hub:
            return read_file(path, offset, size)
        return self._hub.read(path.relative_to(self.folder).as_posix(), offset, size)
