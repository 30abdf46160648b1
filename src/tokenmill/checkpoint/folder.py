"""A model as transformers saves it: JSON files and safetensors."""

import json
import re
from pathlib import Path

import yaml
from safetensors import SafetensorError, safe_open

from tokenmill.checkpoint.base import CONFIG, Checkpoint, describe_licence
from tokenmill.checkpoint.quantized import Method, read_method
from tokenmill.checkpoint.weights import Entry, Weights, rename_tensor
from tokenmill.errors import CheckpointError
from tokenmill.json_config import Config
from tokenmill.models.families import tensor_names_of
from tokenmill.stored import Stored

INDEX_FILE = "model.safetensors.index.json"
CARD = "README.md"
MODELOPT_FILE = "hf_quant_config.json"
HADAMARD_FILE = "hadamard_packing.json"
# Rotary frequencies follow from the config, towers are read apart or not at all, and we scale activations ourselves.
_SPARE = re.compile(
    r".*rotary_emb\.inv_freq|(model\.)?(vision_tower|multi_modal_projector|vision_model|connector|visual)\..*"
    r"|(model\.)?(embed_vision|vision_embedder|audio_tower|embed_audio)\..*"
    # Qwen's multi-token prediction head only drafts.
    r"|(model\.)?mtp\.(fc|norm|pre_fc_norm_(embedding|hidden))\..*"
    r"|(model\.)?mtp\.layers\.\d+\.((input|post_attention)_layernorm|self_attn|mlp)\..*"
    r"|.*\.(input|output|k|v|q|kv|prob)_(scale|global_scale|zero_point)(_ub)?"
)
# Names in downloads that are not the releases'. Some versions of transformers nested the fine-tunes of Qwen3.5 that
# they saved, and some quantizers put Gemma 4's experts under a module of their own.
_RESPELLINGS = (
    (re.compile(r"^model\.(language_model\.){2,}"), "model.language_model."),
    (re.compile(r"^model\.language_model\.visual\."), "model.visual."),
    (re.compile(r"(?<=\d)\.moe\.experts\."), ".experts."),
)


class Folder(Checkpoint):
    def __init__(self, path: Path) -> None:
        self.path = path

    def document(self, name: str, required: bool = True) -> Config:
        if name == CONFIG:
            return read_config(self.path, required)
        return Config.read(self.path / name, required)

    def tokenizer(self) -> tuple[str, Path]:
        path = self.path / "tokenizer.json"
        try:
            return path.read_text("utf-8"), path
        except FileNotFoundError:
            raise CheckpointError(f"{path} is missing; other tokenizer formats are not supported.") from None
        except (OSError, UnicodeError) as error:
            raise CheckpointError(f"{path} is truncated or damaged: {error}.") from None

    def weight_files(self) -> list[Path]:
        if not (self.path / INDEX_FILE).exists():
            return [self.path / "model.safetensors"]
        index = self.document(INDEX_FILE)
        files = index.section("weight_map")
        names = sorted({files.text(tensor) for tensor in files.values})
        if not names:
            raise index.fault("weight_map", "is missing")
        for name in names:
            if Path(name).name != name or not name.endswith(".safetensors"):
                raise index.fault("weight_map", f"names {name}, which is not a safetensors file in the same folder")
        return [self.path / name for name in names]

    def weights(self) -> Weights:
        self.check_format()
        entries = [entry for path in self.weight_files() for entry in _read_header(path)]
        return _Safetensors(self.path, entries, read_method(self.config), tensor_names_of(self.config))

    def check_format(self) -> None:
        read_method(self.config)
        if (self.path / HADAMARD_FILE).exists():
            reason = "says that the weights are rotated, which is not supported"
            raise Config({}, f"{self.path}: ").unsupported(HADAMARD_FILE, reason)

    @property
    def quantization(self) -> str | None:
        method = read_method(self.config)
        if not method:
            return None
        return method.name

    @property
    def licence(self) -> str | None:
        return licence_in(self.path / CARD)


class _Safetensors(Weights):
    def __init__(self, place: Path, entries: list[Entry], method: Method | None, tensor_names: dict[str, str]) -> None:
        super().__init__(place, entries)
        self._method = method
        self._tensor_names = tensor_names

    def matrix(self, module: str, rows: int, columns: int) -> Stored:
        quantized = None
        if self._method:
            quantized = self._method.read(self, module, rows, columns)
        return quantized or super().matrix(module, rows, columns)

    def _own_name(self, name: str) -> str:
        """A model with a vision tower keeps its language model under a prefix, and one with no head has none."""
        name = rename_tensor(name, self._tensor_names)
        candidates = [name, f"language_model.{name}"]
        for prefix in ("model.language_model.", "model.text_model.", ""):
            candidates.append(name.replace("model.", prefix, 1))
        return next((candidate for candidate in candidates if candidate in self._entries), name)

    def _is_spare(self, name: str) -> bool:
        return bool(_SPARE.fullmatch(name))


def read_config(folder: Path, required: bool = True) -> Config:
    """With what ModelOpt says of the quantization in a file of its own, which some checkpoints say nowhere else."""
    config = Config.read(folder / CONFIG, required)
    beside = Config.read(folder / MODELOPT_FILE, required=False)
    # Later releases write the same keys as in config.json.
    own = beside.section("quantization") if "quantization" in beside else beside
    if "quant_algo" not in own:
        return config
    merged = config.section("quantization_config").over({"quant_method": "modelopt"} | own.values)
    return config.under({"quantization_config": merged.values})


def _read_header(path: Path) -> list[Entry]:
    try:
        # The library checks the header against the file. It would copy each tensor, so we map them ourselves.
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except FileNotFoundError:
        pickles = any(path.parent.glob("*.bin")) or any(path.parent.glob("*.pth"))
        hint = ""
        if pickles:
            hint = " Pickled weights are never loaded, since they can run code; convert them."
        raise CheckpointError(f"{path} is missing. Weights must be in safetensors or GGUF files.{hint}") from None
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}). Delete it and fetch it again.") from None
    header.pop("__metadata__", None)
    entries = []
    for name, tensor in header.items():
        start, end = tensor["data_offsets"]
        offset = 8 + length + start
        shape = tuple(tensor["shape"])
        name = _as_released(name)
        entries.append(Entry(name=name, path=path, kind=tensor["dtype"], shape=shape, offset=offset, size=end - start))
    return entries


def _as_released(name: str) -> str:
    for pattern, released in _RESPELLINGS:
        name = pattern.sub(released, name)
    return name


def licence_in(card: Path) -> str | None:
    """From the model card's front matter, where a licence with no standard id is `other` and has a name."""
    try:
        front = re.match(r"\s*---\s*\n(.*?)\n---", card.read_text("utf-8-sig", "replace"), re.DOTALL)
        facts = dict(yaml.safe_load(front[1])) if front else {}
    except (OSError, yaml.YAMLError, TypeError, ValueError):
        return None
    return describe_licence(facts.get("license_name") or facts.get("license"), facts.get("license_link"))
