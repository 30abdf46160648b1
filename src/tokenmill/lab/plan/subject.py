"""What can be learnt about a model without its weights."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tokenmill.checkpoint.folder import CARD, INDEX_FILE, MODELOPT_FILE, read_config
from tokenmill.checkpoint.quantized import read_method
from tokenmill.checkpoint.source import Source
from tokenmill.errors import CheckpointError
from tokenmill.json_config import Config
from tokenmill.models.families import read_spec, read_spec_for_sizing
from tokenmill.models.spec import ModelSpec
from tokenmill.sizing.anatomy import Anatomy
from tokenmill.sizing.memory import format_bytes
from tokenmill.sizing.precision import Precision, stored_precision

_CONFIG = "config.json"
# Files this far below the config's arithmetic are stubs, or half downloaded.
_LEAST_OF_EXPECTED = 0.8


def stored_width_of(config: Config) -> int:
    """The bytes of one unquantized weight in the files."""
    if "float32" in (config.values.get(key) for key in ("dtype", "torch_dtype")):
        return 4
    return 2


@dataclass(frozen=True)
class Subject:
    name: str
    """What a command would be given to load it."""
    config: Config
    anatomy: Anatomy
    stored: Precision
    revision: str | None = None
    file_bytes: int | None = None
    licence: str | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, config: Config, name: str = "MODEL") -> "Subject":
        model = read_spec_for_sizing(config)
        return cls(name, config, Anatomy.of(model), stored_precision(config, model))

    @cached_property
    def served(self) -> ModelSpec | str:
        """Or why Tokenmill's own engine cannot run it."""
        try:
            read_method(self.config)
            return read_spec(self.config)
        except CheckpointError as error:
            return str(error)

    @property
    def is_quantized(self) -> bool:
        return "quantization_config" in self.config

    @property
    def has_mtp_head(self) -> bool:
        """By its config. Only the tensors can tell for sure."""
        sections = (self.config, self.config.section("text_config"))
        return any(section.values.get("mtp_num_hidden_layers") for section in sections)

    @property
    def stored_width(self) -> int:
        return stored_width_of(self.config)

    def precision(self, quantization: str) -> Precision:
        if quantization == self.stored.name:
            return self.stored
        return Precision.of(quantization)

    def weights_bytes(self, quantization: str) -> int:
        """On GPUs, whose engines narrow 32-bit weights to 16."""
        computed = self.precision(quantization).weight_bytes(self.anatomy)
        if quantization != self.stored.name or not self.file_bytes:
            return computed
        if self.file_bytes > 1.8 * computed and self.stored_width == 4:
            return self.file_bytes // 2
        return self.file_bytes

    def loads_as(self, quantization: str) -> bool:
        """Whether GPU engines can make that precision from this checkpoint as they load it."""
        return quantization == self.stored.name or (self.stored.name, quantization) == ("bf16", "fp8")


def find_subject(model: str, revision: str | None) -> Subject:
    path = Path(model).expanduser()
    if path.suffix == ".gguf" or (":" in model and not path.exists()):
        raise CheckpointError(f"{model} is in GGUF. A plan needs the model's config.json, so name the original.")
    if path.is_file() or (path.suffix == ".json" and not path.is_dir()):
        if revision:
            raise CheckpointError(f"{model} is a file, and --revision applies only to a Hub id.")
        # Under another name, a config says nothing about the files beside it.
        if path.name == _CONFIG:
            return _with_files(Subject.of(read_config(path.parent)), str(path.parent), Source(str(path.parent), None))
        return Subject.of(Config.read(path))
    source = Source(model, revision, [_CONFIG, CARD, INDEX_FILE, MODELOPT_FILE])
    return _with_files(Subject.of(read_config(source.folder)), model, source, revision)


def _with_files(bare: Subject, name: str, source: Source, revision: str | None = None) -> Subject:
    folder = source.folder
    notes = []
    size = source.weight_bytes()
    if size is None:
        metadata = Config.read(folder / INDEX_FILE, required=False).section("metadata")
        if "total_size" in metadata:
            size = int(metadata.number("total_size"))
    expected = bare.stored.weight_bytes(bare.anatomy)
    if size is not None and size < _LEAST_OF_EXPECTED * expected:
        notes.append(f"The weight files hold only {format_bytes(size)}, so the size is worked out from the config.")
        size = None
    return Subject(
        name=name,
        config=bare.config,
        anatomy=bare.anatomy,
        stored=bare.stored,
        revision=revision,
        file_bytes=size,
        licence=source.checkpoint.licence,
        notes=tuple(notes),
    )
