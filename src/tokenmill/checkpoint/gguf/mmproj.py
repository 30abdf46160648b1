"""llama.cpp's mmproj file, which holds the vision tower of a GGUF model."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from tokenmill.arrays import Array, to_float32
from tokenmill.checkpoint.gguf import Fetch, read_file, read_header
from tokenmill.checkpoint.gguf.blocks import BLOCKS
from tokenmill.checkpoint.towers import TowerFiles
from tokenmill.checkpoint.weights import FLOATS, Entry
from tokenmill.errors import CheckpointError
from tokenmill.json_config import Config

_LAYER_TENSOR = re.compile(r"v\.blk\.(\d+)\.(\w+)\.(\w+)")
# Gemma 4's audio tower shares the file.
_AUDIO_TENSOR = re.compile(r"(a|mm\.a)\..*")


class Mmproj(TowerFiles, ABC):
    """A subclass for each projector type. All but the tensors' values is read from the header."""

    language_models: ClassVar[tuple[str, ...]]
    """The model types that it may belong to, less any `_text`."""
    model_type: ClassVar[str]
    tensor_names: ClassVar[dict[str, str]]
    """From a tensor's or a module's name in the file, outside the layers."""
    layer_prefix: ClassVar[str] = ""
    layer_modules: ClassVar[dict[str, str]] = {}

    def __init__(self, path: Path, metadata: Config, entries: list[Entry]) -> None:
        self.path = path
        self._metadata = metadata
        self._vision = metadata.prefixed("clip.vision.")
        self._by_file_name = {entry.name: entry for entry in entries if not _AUDIO_TENSOR.fullmatch(entry.name)}
        self.output_width = self._vision.count("projection_dim")
        self._entries: dict[str, Entry] = {}
        for entry in self._by_file_name.values():
            if entry.kind not in FLOATS and entry.kind not in BLOCKS:
                raise entry.fault(f"is {entry.kind}; supported: {', '.join([*FLOATS, *BLOCKS])}")
            name = self._rename(entry.name)
            if name is None:
                raise entry.fault("has no place in this kind of vision tower")
            self._entries[name] = entry
        if metadata.flag("clip.use_silu"):
            raise metadata.unsupported("clip.use_silu", "is true; supported: false")
        values = {"model_type": self.model_type, "text_config": {"hidden_size": self.output_width}}
        self.config = Config(values | self._config(), f"{path}: ")

    @property
    def model_name(self) -> str:
        return self._metadata.text("general.name", "")

    @property
    def is_quantized(self) -> bool:
        return any(entry.kind not in FLOATS for entry in self._entries.values())

    @property
    def file_bytes(self) -> int:
        return max(entry.offset + entry.size for entry in self._by_file_name.values())

    @property
    def image_settings(self) -> Config:
        values = {key: self._vision.values.get(key) for key in ("image_mean", "image_std")}
        return Config(values | self._image_settings(), f"{self.path}: ")

    def check_whole(self) -> None:
        size = self.path.stat().st_size
        if size < self.file_bytes:
            raise CheckpointError(
                f"{self.path} is truncated, at {size:,} of {self.file_bytes:,} bytes. Delete it and fetch it again."
            )

    def tensor(self, name: str, shape: tuple[int, ...]) -> Array:
        if name not in self._entries:
            raise CheckpointError(f"{self.path} lacks the tensor that transformers calls {name}.")
        entry = self._entries[name]
        values = self._restore(name, self._floats(entry))
        # GGUF has no scalars.
        if values.shape != (shape or (1,)):
            raise entry.fault(f"is {entry.shape}, but the file's metadata implies {shape} in transformers' layout")
        return values.reshape(shape)

    def check_all_used(self, names: Collection[str]) -> None:
        for name, entry in self._entries.items():
            if name not in names:
                raise entry.fault("has no place in the vision tower that its metadata describes")

    @abstractmethod
    def _config(self) -> dict[str, Any]:
        """The keys of config.json that describe the tower."""

    @abstractmethod
    def _image_settings(self) -> dict[str, Any]:
        """The file has few of the processor's settings. The rest are those of the family's releases."""

    def _restore(self, name: str, values: Array) -> Array:
        """Undoes what llama.cpp's converter did to a tensor."""
        return values

    def _rename(self, file_name: str) -> str | None:
        if file_name in self.tensor_names:
            return self.tensor_names[file_name]
        match = _LAYER_TENSOR.fullmatch(file_name)
        if match and match[2] in self.layer_modules:
            return f"{self.layer_prefix}.{match[1]}.{self.layer_modules[match[2]]}.{match[3]}"
        module, _, role = file_name.rpartition(".")
        if module in self.tensor_names:
            return f"{self.tensor_names[module]}.{role}"
        return None

    def _shape(self, file_name: str, rank: int) -> tuple[int, ...]:
        entry = self._by_file_name.get(file_name)
        if entry is None:
            raise CheckpointError(f"Tensor {file_name} is missing from {self.path}.")
        if len(entry.shape) != rank:
            raise entry.fault(f"is {entry.shape}, but should have {rank} dimensions")
        return entry.shape

    def _floats(self, entry: Entry) -> Array:
        if entry.kind in FLOATS:
            return to_float32(entry.map())
        rows = entry.map().reshape(math.prod(entry.shape[:-1]), -1)
        return BLOCKS[entry.kind].decode(rows).floats().reshape(entry.shape)


class _Gemma3(Mmproj):
    language_models = ("gemma3",)
    model_type = "gemma3"
    tensor_names: ClassVar = {
        "v.patch_embd": "vision_tower.embeddings.patch_embedding",
        "v.position_embd": "vision_tower.embeddings.position_embedding",
        "v.post_ln": "vision_tower.post_layernorm",
        "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
        "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
    }
    layer_prefix = "vision_tower.encoder.layers"
    layer_modules: ClassVar = {
        "ln1": "layer_norm1",
        "ln2": "layer_norm2",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_out": "self_attn.out_proj",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
    }

    def _config(self) -> dict[str, Any]:
        vision = self._vision
        patches_per_side = vision.count("image_size") // vision.count("patch_size")
        tower = {
            "image_size": vision.count("image_size"),
            "patch_size": vision.count("patch_size"),
            "hidden_size": vision.count("embedding_length"),
            "intermediate_size": vision.count("feed_forward_length"),
            "num_hidden_layers": vision.count("block_count"),
            "num_attention_heads": vision.count("attention.head_count"),
            "layer_norm_eps": vision.number("attention.layer_norm_epsilon"),
        }
        tokens_per_side = patches_per_side // vision.count("projector.scale_factor", 4)
        return {"vision_config": tower, "mm_tokens_per_image": tokens_per_side**2}

    def _image_settings(self) -> dict[str, Any]:
        edge = self._vision.count("image_size")
        return {"size": {"height": edge, "width": edge}}

    def _rename(self, file_name: str) -> str | None:
        # The first converters gave the MLP's matrices each other's names.
        is_swapped = self._shape("v.blk.0.ffn_up.weight", 2)[1] != self._vision.count("embedding_length")
        if is_swapped and ".ffn_up." in file_name:
            return super()._rename(file_name.replace(".ffn_up.", ".ffn_down."))
        if is_swapped:
            return super()._rename(file_name.replace(".ffn_down.", ".ffn_up."))
        return super()._rename(file_name)

    def _restore(self, name: str, values: Array) -> Array:
        if name.endswith("mm_soft_emb_norm.weight"):
            return values - 1
        return values


class _Gemma4(Mmproj):
    language_models = ("gemma4", "gemma4_unified")
    model_type = "gemma4"
    tensor_names: ClassVar = {
        "v.patch_embd": "vision_tower.patch_embedder.input_proj",
        "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
        "v.std_bias": "vision_tower.std_bias",
        "v.std_scale": "vision_tower.std_scale",
        "mm.input_projection": "embed_vision.embedding_projection",
    }
    layer_prefix = "vision_tower.encoder.layers"
    layer_modules: ClassVar = {
        "ln1": "input_layernorm",
        "attn_post_norm": "post_attention_layernorm",
        "ln2": "pre_feedforward_layernorm",
        "ffn_post_norm": "post_feedforward_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_out": "self_attn.o_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
    }

    def _config(self) -> dict[str, Any]:
        vision = self._vision
        [head_size] = self._shape("v.blk.0.attn_q_norm.weight", 1)
        tower = self._patch_sizes() | {
            "hidden_size": vision.count("embedding_length"),
            "intermediate_size": vision.count("feed_forward_length"),
            "num_hidden_layers": vision.count("block_count"),
            "num_attention_heads": vision.count("attention.head_count"),
            "num_key_value_heads": self._shape("v.blk.0.attn_k.weight", 2)[0] // max(1, head_size),
            "head_dim": head_size,
            "rms_norm_eps": vision.number("attention.layer_norm_epsilon"),
            "position_embedding_size": self._shape("v.position_embd.weight", 3)[1],
            "use_clipped_linears": "v.blk.0.attn_q.input_max" in self._by_file_name,
            "standardize": "v.std_scale" in self._by_file_name,
        }
        return {"vision_config": tower}

    def _image_settings(self) -> dict[str, Any]:
        return self._patch_sizes() | {"do_normalize": True}

    def _patch_sizes(self) -> dict[str, Any]:
        return {
            "patch_size": self._vision.count("patch_size"),
            "pooling_kernel_size": self._vision.count("projector.scale_factor", 3),
        }

    def _rename(self, file_name: str) -> str | None:
        name = super()._rename(file_name)
        if name and name.startswith(self.layer_prefix):
            # A layer's projections wrap their matrix, to clip what goes in and out.
            return name.replace("_proj.weight", "_proj.linear.weight")
        return name

    def _restore(self, name: str, values: Array) -> Array:
        if name.endswith("input_proj.weight") and values.ndim == 4:
            return values.transpose(0, 2, 3, 1).reshape(len(values), -1)
        return values


class _Gemma4Unified(_Gemma4):
    model_type = "gemma4_unified"
    tensor_names: ClassVar = {
        "v.patch_norm.1": "embed_vision.patch_ln1",
        "v.patch_embd": "embed_vision.patch_dense",
        "v.patch_norm.2": "embed_vision.patch_ln2",
        "v.position_embd.weight": "embed_vision.pos_embedding",
        "v.patch_norm.3": "embed_vision.pos_norm",
        "mm.input_projection": "embed_vision.multimodal_embedder.embedding_projection",
    }
    layer_modules: ClassVar = {}

    def _config(self) -> dict[str, Any]:
        width = self._vision.count("embedding_length")
        tower = self._patch_sizes() | {
            "mm_embed_dim": width,
            "output_proj_dims": width,
            "mm_posemb_size": self._shape("v.position_embd.weight", 3)[1],
            "rms_norm_eps": self._vision.number("attention.layer_norm_epsilon"),
        }
        return {"vision_config": tower}

    def _restore(self, name: str, values: Array) -> Array:
        if name.endswith("pos_embedding"):
            return values.transpose(1, 0, 2)
        if name.endswith(("patch_dense.weight", "patch_ln1.weight", "patch_ln1.bias")):
            # The file has a patch's inputs channel by channel, and transformers pixel by pixel.
            by_channel = values.reshape(*values.shape[:-1], 3, -1)
            return by_channel.swapaxes(-1, -2).reshape(values.shape)
        return values


class _Qwen3Vl(Mmproj):
    """Qwen3.5's tower is this one with no DeepStack."""

    language_models = ("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe")
    model_type = "qwen3_vl"
    _PATCHES = "visual.patch_embed.proj.weight"
    _SECOND_FRAME = f"{_PATCHES}.1"
    tensor_names: ClassVar = {
        "v.patch_embd": "visual.patch_embed.proj",
        "v.patch_embd.weight.1": _SECOND_FRAME,
        "v.position_embd": "visual.pos_embed",
        "v.post_ln": "visual.merger.norm",
        "mm.0": "visual.merger.linear_fc1",
        "mm.2": "visual.merger.linear_fc2",
    }
    layer_prefix = "visual.blocks"
    layer_modules: ClassVar = {
        "ln1": "norm1",
        "ln2": "norm2",
        "attn_qkv": "attn.qkv",
        "attn_out": "attn.proj",
        "ffn_up": "mlp.linear_fc1",
        "ffn_down": "mlp.linear_fc2",
    }

    def check_all_used(self, names: Collection[str]) -> None:
        super().check_all_used({*names, self._SECOND_FRAME})

    def _config(self) -> dict[str, Any]:
        vision = self._vision
        tower = {
            "patch_size": vision.count("patch_size"),
            "spatial_merge_size": vision.count("spatial_merge_size", 2),
            "hidden_size": vision.count("embedding_length"),
            "intermediate_size": vision.count("feed_forward_length"),
            "depth": vision.count("block_count"),
            "num_heads": vision.count("attention.head_count"),
            "num_position_embeddings": self._shape("v.position_embd.weight", 2)[0],
            "out_hidden_size": self.output_width,
            "deepstack_visual_indexes": self._deepstack_layers(),
        }
        if self._shape("v.patch_embd.weight.1", 4) != self._shape("v.patch_embd.weight", 4):
            raise self._entries[self._SECOND_FRAME].fault("should have the shape of v.patch_embd.weight")
        return {"vision_config": tower}

    def _image_settings(self) -> dict[str, Any]:
        return {
            "patch_size": self._vision.count("patch_size"),
            "merge_size": self._vision.count("spatial_merge_size", 2),
            "min_pixels": self._vision.count("image_min_pixels", 256 * 256),
            "max_pixels": self._vision.count("image_max_pixels", 4096 * 4096),
        }

    def _deepstack_layers(self) -> list[int]:
        return [layer for layer, is_read in enumerate(self._vision.items("is_deepstack_layers")) if is_read]

    def _rename(self, file_name: str) -> str | None:
        match = re.fullmatch(r"v\.deepstack\.(\d+)\.(norm|fc1|fc2)\.(\w+)", file_name)
        layers = self._deepstack_layers()
        if not match or int(match[1]) not in layers:
            return super()._rename(file_name)
        module = match[2].replace("fc", "linear_fc")
        return f"visual.deepstack_merger_list.{layers.index(int(match[1]))}.{module}.{match[3]}"

    def _restore(self, name: str, values: Array) -> Array:
        if name == self._PATCHES:
            return np.stack([values, self._floats(self._entries[self._SECOND_FRAME])], axis=2)
        return values


_PROJECTORS: dict[str, type[Mmproj]] = {
    "gemma3": _Gemma3,
    "gemma4v": _Gemma4,
    "gemma4uv": _Gemma4Unified,
    "qwen3vl_merger": _Qwen3Vl,
}


def open_mmproj(path: Path, fetch: Fetch = read_file) -> Mmproj:
    header = read_header(path, fetch)
    metadata = Config(header.values, f"{path}: ")
    architecture = metadata.text("general.architecture")
    if architecture != "clip":
        raise metadata.fault("general.architecture", f"is {architecture}, so this is not an mmproj file")
    key = metadata.either("clip.vision.projector_type", "clip.projector_type")
    projector = metadata.text(key)
    if projector not in _PROJECTORS:
        raise metadata.unsupported(key, f"is {projector}; supported: {', '.join(_PROJECTORS)}")
    return _PROJECTORS[projector](path, metadata, header.entries)
