"""Ollama has a converter of its own. This restates its Qwen and Gemma 4 files as llama.cpp's would have written them.

The weights' values are the same. Some keys and tensors have other names, and the towers are in the model's file.
"""

import re
from dataclasses import replace
from typing import Any

from tokenmill.checkpoint.gguf.header import Header
from tokenmill.checkpoint.weights import Entry
from tokenmill.json_config import Config
from tokenmill.models.families import GGUF_ARCHITECTURES

_ARCHITECTURES = ("gemma4", "qwen35", "qwen35moe", "qwen3next", "qwen3vl", "qwen3vlmoe")
# A tower is only ever read from an mmproj file, and a multi-token prediction head only drafts.
_UNUSED_TENSOR = re.compile(r"(v|a|mm|model\.vision_tower|mtp)\..+")
_TOWER_KEY = re.compile(r"(vision|audio)\..+|(image|vision_start|vision_end)_token_id")
_TENSOR_ENDINGS = {".ssm_dt": ".ssm_dt.bias", ".ffn_gate_inp.per_expert_scale": ".ffn_down_exps.scale"}
_MROPE_SECTION_KEYS = ("mrope_sections", "rope.mrope_section")


def restate_ollama_header(file: Config, entries: list[Entry]) -> Header:
    """Any other file stays as it is."""
    architecture = file.values.get("general.architecture")
    if architecture not in _ARCHITECTURES:
        return Header(values=file.values, entries=entries)

    prefix = f"{architecture}."
    values = {key: value for key, value in file.values.items() if not key.startswith(prefix)}
    for key, value in _restate_keys(file.prefixed(prefix), architecture).items():
        values[prefix + key] = value
    if architecture == "gemma4" and values.get("tokenizer.ggml.pre") == "gemma4":
        # Ollama calls it "llama", which would take the merges from scores that do not give them.
        values["tokenizer.ggml.model"] = "gemma4"
    used = [entry for entry in entries if not _UNUSED_TENSOR.fullmatch(entry.name)]
    return Header(values=values, entries=[_renamed(entry) for entry in used])


def _restate_keys(metadata: Config, architecture: str) -> dict[str, Any]:
    values = {key: value for key, value in metadata.values.items() if not _TOWER_KEY.fullmatch(key)}

    # llama.cpp's files leave these to the architecture.
    _, gguf = GGUF_ARCHITECTURES[architecture]
    implied = {"ssm.v_head_reordered": gguf.tiles_value_heads, "rope.mrope_interleaved": True, "norm_top_k_prob": True}
    for key, expected in implied.items():
        if values.pop(key, expected) != expected:
            raise metadata.unsupported(key, f"is not {str(expected).lower()}, as it is for every known {architecture}")

    for key in _MROPE_SECTION_KEYS:
        if key in metadata:
            sections = values.pop(key)
            if metadata.under(values).items("rope.dimension_sections")[:3] not in ([], metadata.items(key)[:3]):
                raise metadata.fault(key, "differs from rope.dimension_sections")
            values.setdefault("rope.dimension_sections", sections)

    if "vision.deepstack_visual_indexes" in metadata and "n_deepstack_layers" in gguf.keys:
        values.setdefault("n_deepstack_layers", len(metadata.items("vision.deepstack_visual_indexes")))

    # A recurrent layer has no KV heads.
    kv_heads = values.get("attention.head_count_kv")
    if isinstance(kv_heads, list) and 0 in kv_heads and "attention.recurrent_layers" in gguf.keys:
        values.setdefault("attention.recurrent_layers", [count == 0 for count in kv_heads])
        values["attention.head_count_kv"] = [count for count in kv_heads if count]
    return values


def _renamed(entry: Entry) -> Entry:
    for theirs, usual in _TENSOR_ENDINGS.items():
        if entry.name.endswith(theirs):
            return replace(entry, name=entry.name.removesuffix(theirs) + usual)
    return entry
