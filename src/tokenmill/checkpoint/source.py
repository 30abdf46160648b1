"""Turns a Hub id, a folder, a GGUF file or a voice into local files."""

import contextlib
import copy
from pathlib import Path
from typing import Self

from tokenmill.checkpoint.base import CONFIG, Checkpoint
from tokenmill.checkpoint.folder import CARD, HADAMARD_FILE, INDEX_FILE, MODELOPT_FILE, Folder
from tokenmill.checkpoint.gguf import SPLIT, Gguf, read_file
from tokenmill.checkpoint.gguf.mmproj import Mmproj, open_mmproj
from tokenmill.checkpoint.hub import Repository
from tokenmill.checkpoint.layouts import MODEL_INDEX, BareConfig, Diffusion, Voice
from tokenmill.checkpoint.names import is_drafter, is_mmproj, is_mtp_head, tag_of
from tokenmill.checkpoint.options import LoadOptions
from tokenmill.checkpoint.pins import pinned
from tokenmill.checkpoint.tasks import MODULES, companions, optional_companions
from tokenmill.errors import CheckpointError, HubAwayError
from tokenmill.settings.values import did_you_mean

SMALL_FILES = [
    CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    INDEX_FILE,
    MODELOPT_FILE,
    HADAMARD_FILE,
    MODULES,
    MODEL_INDEX,
]
_FILES = (".gguf", ".onnx")
_SHOWN = 40


class Source:
    """Reads all but the weights at once, so that an unsupported model is refused before they download."""

    def __init__(
        self, model: str, revision: str | None, small_files: list[str] = SMALL_FILES, refresh: bool = False
    ) -> None:
        self.name = model
        self._hub: Repository | None = None
        self.folder: Path
        self.checkpoint: Checkpoint
        path = Path(model).expanduser()
        if path.exists() and revision:
            raise CheckpointError(f"{model} is on this machine, and --revision applies only to a Hub id.")
        if path.exists():
            self._open_local(path.absolute())
        elif model.startswith(("/", ".", "~")) or (path.suffix in _FILES and ":" not in model):
            noun = "file" if path.suffix in _FILES else "folder"
            raise CheckpointError(f"There is no {noun} {model}.")
        else:
            if not revision and not refresh:
                revision = pinned(model)
            name, has_tag, tag = model.partition(":")
            self._hub = Repository(name, revision, refresh)
            if has_tag:
                self.folder = self._hub.snapshot([CARD])
                self.checkpoint = self._tagged(tag)
            else:
                self.folder = self._hub.snapshot(small_files)
                self.checkpoint = Folder(self.folder)
        if type(self.checkpoint) is Folder:
            self._settle_folder(model, self.checkpoint)

    @property
    def commit(self) -> str | None:
        if not self._hub:
            return None
        return self._hub.revision

    def loaded_with(self, options: LoadOptions) -> Self:
        source = copy.copy(self)
        source.checkpoint = options.apply(self.checkpoint)
        return source

    def fetch_weights(self) -> None:
        if self._hub and not all(path.exists() for path in self.checkpoint.weight_files()):
            self._hub.snapshot(self._weight_names())

    def fetch_file(self, path: Path) -> None:
        if self._hub and not path.exists():
            self._hub.snapshot([path.relative_to(self.folder).as_posix()])

    def mmproj_paths(self) -> list[Path]:
        """Of the vision towers in a GGUF model's folder or repository, fetched or not."""
        names = self._names("**/*.gguf" if self._hub else "*.gguf")
        return [self.folder / name for name in sorted(names) if is_mmproj(name)]

    def mtp_head_paths(self) -> list[Path]:
        """Of the files beside a GGUF model that are named as multi-token prediction heads, fetched or not."""
        names = set(self._names("**/*.gguf" if self._hub else "*.gguf"))
        if not self._hub:
            names.update(self._names("[Mm][Tt][Pp]/*.gguf"))
        return [self.folder / name for name in sorted(names) if is_mtp_head(name)]

    def beside(self, path: Path) -> Self:
        """Another GGUF file of the same folder or repository. Only its header is read."""
        other = copy.copy(self)
        other.checkpoint = Gguf(path, self._read)
        return other

    def named_mmproj(self, name: str) -> Path:
        """A path, or the name of a file beside the model."""
        path = Path(name).expanduser()
        if path.is_file():
            return path.absolute()
        if self.folder / name in self.mmproj_paths():
            return self.folder / name
        raise CheckpointError(f"There is no file {name}, which --mmproj names.")

    def open_mmproj(self, path: Path) -> Mmproj:
        return open_mmproj(path, self._read)

    def weight_bytes(self) -> int | None:
        """Fetched or not. None unless each file's size is known."""
        names = self._weight_names()
        sizes = {name: (self.folder / name).stat().st_size for name in names if (self.folder / name).is_file()}
        if len(sizes) < len(names) and self._hub:
            sizes = {name: size for name, size in (self._hub.files() or {}).items() if name in names}
        if len(sizes) != len(names):
            return None
        return sum(sizes.values())

    def _weight_names(self) -> list[str]:
        return [path.relative_to(self.folder).as_posix() for path in self.checkpoint.weight_files()]

    def _open_local(self, path: Path) -> None:
        self.name = str(path)
        self.folder = path if path.is_dir() else path.parent
        if path.is_dir():
            self.checkpoint = Folder(path)
        elif path.suffix == ".json":
            self.checkpoint = BareConfig(path)
        elif path.suffix == ".onnx":
            self.checkpoint = Voice(path)
        else:
            self.checkpoint = Gguf.open(path)

    def _settle_folder(self, model: str, folder: Folder) -> None:
        if (self.folder / MODEL_INDEX).exists():
            folder = Diffusion(self.folder, self._listed())
            self.checkpoint = folder
        elif not (self.folder / CONFIG).exists():
            self._ask_for_one(model, "GGUF files", self._offered_ggufs())
            self._ask_for_one(model, "voices", self._voices())
            return
        if self._hub:
            wanted = companions(folder)
            if wanted:
                self._hub.snapshot(wanted)
            # Text is served without these.
            optional = optional_companions(folder)
            if optional:
                with contextlib.suppress(HubAwayError):
                    self._hub.snapshot(optional)

    def _ask_for_one(self, model: str, kind: str, names: list[str]) -> None:
        if not names:
            return
        if self._hub:
            names = [tag_of(name) for name in names]
            example = f"{model}:{names[0]}"
        else:
            example = str(self.folder / names[0])
        choices = ", ".join(names[:_SHOWN])
        if len(names) > _SHOWN:
            choices += " and more"
        raise CheckpointError(f"{model} holds {kind}: {choices}. Name one, as in {example}.")

    def _tagged(self, tag: str) -> Checkpoint:
        assert self._hub is not None
        voices = self._voices()
        if not voices or self._ggufs():
            return Gguf(self.folder / self._choose(tag), self._read)
        by_tag = {tag_of(name): name for name in voices}
        file = by_tag.get(tag_of(tag))
        if not file:
            raise CheckpointError(f"There is no voice {tag!r} in {self._hub.name}.{did_you_mean(tag, by_tag)}")
        self._hub.snapshot([f"{file}.json"])
        return Voice(self.folder / file)

    def _listed(self) -> list[str] | None:
        if not self._hub:
            return None
        return list(self._hub.files() or ()) or None

    def _names(self, pattern: str) -> list[str]:
        return self._listed() or [path.relative_to(self.folder).as_posix() for path in self.folder.glob(pattern)]

    def _voices(self) -> list[str]:
        return sorted(
            name.removesuffix(".json") for name in self._names("**/*.onnx.json") if name.endswith(".onnx.json")
        )

    def _ggufs(self) -> list[str]:
        """The first file of each model. Vision towers lie beside them."""
        names = self._names("**/*.gguf")
        found = []
        for name in names:
            part = SPLIT.search(name)
            is_first = not part or int(part[1]) == 1
            if is_first and not is_mmproj(name) and name.endswith(".gguf"):
                found.append(name)
        return sorted(found)

    def _offered_ggufs(self) -> list[str]:
        """What looks like a drafter can still be asked for by its whole name."""
        files = self._ggufs()
        return [name for name in files if not is_drafter(name)] or files

    def _choose(self, tag: str) -> str:
        files = self._ggufs()
        found = [name for name in files if tag.upper() in (name.upper(), tag_of(name).upper())]
        if len(found) > 1:
            raise CheckpointError(f"{self.name} could be {' or '.join(found)}. Put the file's name after the colon.")
        if not found:
            if files:
                held = f"It has {', '.join(map(tag_of, self._offered_ggufs()))}"
            else:
                held = "It has no GGUF files"
            raise CheckpointError(f"There is no {tag!r} in {self.name.partition(':')[0]}. {held}.")
        return found[0]

    def _read(self, path: Path, offset: int, size: int) -> bytes:
        if path.exists() or not self._hub:
            return read_file(path, offset, size)
        return self._hub.read(path.relative_to(self.folder).as_posix(), offset, size)
