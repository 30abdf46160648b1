"""Writes a tiny checkpoint's tower as an mmproj file. scripts/check_gguf.py checks llama.cpp's own."""

import json
import re

import gguf
import numpy as np
from safetensors.torch import load_file

from support import ggufs

_PROJECTORS = {"gemma3": "gemma3", "gemma4": "gemma4v", "gemma4_unified": "gemma4uv"}
_SUFFIXES = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")


def write(folder, path, kind=ggufs.TYPES.F32, edit=lambda metadata, tensors: None):
    config = json.loads((folder / "config.json").read_text())
    family, tower = config["model_type"], config["vision_config"]
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    num_layers = tower.get("depth", tower.get("num_hidden_layers", 0))
    deepstack = tower.get("deepstack_visual_indexes", [])
    vision = {
        "projector_type": _PROJECTORS.get(family, "qwen3vl_merger"),
        "projection_dim": config["text_config"]["hidden_size"],
        "image_size": tower.get("image_size", 224),
        "patch_size": tower["patch_size"],
        "embedding_length": tower.get("hidden_size") or tower["mm_embed_dim"],
        "feed_forward_length": tower.get("intermediate_size", 0),
        "block_count": num_layers,
        "attention.head_count": tower.get("num_heads", tower.get("num_attention_heads", 0)),
        "attention.layer_norm_epsilon": 1e-6,
        "image_mean": list(map(float, settings["image_mean"])),
        "image_std": list(map(float, settings["image_std"])),
        "is_deepstack_layers": [layer in deepstack for layer in range(num_layers or 1)],
    }
    if family == "gemma3":
        vision["projector.scale_factor"] = 2
    metadata = {f"clip.vision.{key}": value for key, value in vision.items()}

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, num_layers)
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if re.search("vis(ion|ual)|projector", name):
            for own, values in _converted(name, np.atleast_1d(tensor.float().numpy()), deepstack):
                tensors[names.get_name(own, try_suffixes=_SUFFIXES) or own] = values
    edit(metadata, tensors)

    out = gguf.GGUFWriter(path, "clip")
    for key, value in metadata.items():
        out.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        wanted = kind if values.ndim == 2 and values.shape[1] % 32 == 0 else ggufs.TYPES.F32
        out.add_tensor(name, ggufs.blocks_of(np.ascontiguousarray(values), wanted), raw_dtype=wanted)
    _finish(out)
    return path


def dequantize(path, to):
    """By the gguf package, since llama-quantize does not take an mmproj file."""
    reader, out = gguf.GGUFReader(path), gguf.GGUFWriter(to, "clip")
    for key, field in reader.fields.items():
        if key.startswith("clip."):
            out.add_key_value(key, field.contents(), *field.types)
    assert any(tensor.tensor_type == ggufs.TYPES.Q8_0 for tensor in reader.tensors)
    for tensor in reader.tensors:
        out.add_tensor(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type))
    _finish(out)
    return to


def _finish(out):
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def write_model(folder, path, name=None):
    """The language model, with the markers of images among its control tokens."""
    saved = json.loads((folder / "tokenizer.json").read_text())

    def edit(out):
        for token in saved["added_tokens"]:
            out.kv_data[0]["tokenizer.ggml.tokens"].value[token["id"]] = token["content"]
            out.kv_data[0]["tokenizer.ggml.token_type"].value[token["id"]] = gguf.TokenType.CONTROL
        if name:
            out.add_name(name)

    ggufs.write(folder, path, edit=edit)
    return path


def _converted(name, values, deepstack):
    """Under GGUF's name, or one that the gguf package knows."""
    role = name.rpartition(".")[2]
    if ".visual." in name:
        return _qwen(name.partition(".visual.")[2], values, deepstack)
    if name.endswith("mm_soft_emb_norm.weight"):
        return [(name, values + 1)]
    if name.endswith("patch_embedder.input_proj.weight"):
        return [(name, values.reshape(-1, 16, 16, 3).transpose(0, 3, 1, 2))]
    if name.endswith("position_embedding_table"):
        return [("v.position_embd.weight", values)]
    if name.endswith("pos_embedding"):
        return [("v.position_embd.weight", values.transpose(1, 0, 2))]
    if name.endswith("embedding_projection.weight"):
        return [("mm.input_projection.weight", values)]
    unified = {"patch_ln1": "patch_norm.1", "patch_ln2": "patch_norm.2", "pos_norm": "patch_norm.3"}
    own = (unified | {"patch_dense": "patch_embd"}).get(name.split(".")[-2])
    if own and values.shape[-1] == 48 * 48 * 3:
        values = values[..., np.arange(48 * 48 * 3).reshape(-1, 3).T.ravel()]
    if own:
        return [(f"v.{own}.{role}", values)]
    name = name.replace("model.vision_tower.encoder.", "vision_model.model.").replace(".linear.weight", ".weight")
    return [(name.replace("projection_weight", "projection.weight"), values)]


def _qwen(name, values, deepstack):
    if name == "patch_embed.proj.weight":
        return [("v.patch_embd.weight", values[:, :, 0]), ("v.patch_embd.weight.1", values[:, :, 1])]
    if name.startswith("deepstack_merger_list."):
        _, index, rest = name.split(".", 2)
        return [(f"v.deepstack.{deepstack[int(index)]}.{rest.removeprefix('linear_')}", values)]
    module, _, role = name.rpartition(".")
    merger = {"merger.norm": "v.post_ln", "merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2"}
    return [(f"{merger[module]}.{role}" if module in merger else f"visual.{name}", values)]
