"""Makes a GGUF file of random weights at a real model's widths, with its layers and vocabulary cut by the same share.

llama.cpp's converter lays the file out, and llama-quantize chooses each tensor's type. Quantizing billions of random
weights would take minutes, so only every 256th row has any. The other rows are then filled with blocks of those.

With --mtp-head, it makes the `mtp-*.gguf` for such a model instead. That is one layer whatever the model's depth, so
its attention heads and its MLP are cut by the same share. Its input projection cannot be cut.
"""

import argparse
import importlib
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from tokenmill.checkpoint.gguf.blocks import SIZES
from tokenmill.checkpoint.gguf.header import Header, parse

VOCABULARIES = {"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35", "gemma4_text": "gemma-4"}
ROW_STRIDE = 256
# Routers and convolutions are this small at most, and are random throughout.
SMALL_TENSOR_VALUES = 1 << 20
HEADER_BYTES = 64 << 20
WEIGHT_STD = 0.02
# With a tied head and a larger embedding, a random model repeats its last token, and always picks the same experts.
EMBEDDING_STD = 0.004
NORMAL_TOKEN = 1
K_QUANT_BLOCK = 256


def cut_config(path: Path, num_layers: int, is_mtp_head: bool) -> dict[str, Any]:
    whole = json.loads(path.read_bytes())
    config = whole.get("text_config", whole)
    share = num_layers / config["num_hidden_layers"]
    layer_types = config["layer_types"][:num_layers]
    if config["layer_types"] != layer_types * round(1 / share):
        sys.exit(f"Error: {num_layers} layers do not repeat to make this model's pattern of layers.")
    kept = {key: value for key, value in config.items() if not key.startswith("mtp_") and "token_id" not in key}
    vocab_size = 64 * round(config["vocab_size"] * share / 64)
    if is_mtp_head:
        kept |= cut_layer(config, share) | {"mtp_num_hidden_layers": 1}
    return kept | {"num_hidden_layers": num_layers, "layer_types": layer_types, "vocab_size": vocab_size}


def cut_layer(config: dict[str, Any], share: float) -> dict[str, int]:
    sizes = {"num_attention_heads": math.ceil(config["num_attention_heads"] * share), "num_key_value_heads": 1}
    for key in ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"):
        if key in config:
            sizes[key] = K_QUANT_BLOCK * math.ceil(config[key] * share / K_QUANT_BLOCK)
    return sizes


def mtp_shapes(shapes: dict[str, torch.Size], config: dict[str, Any]) -> dict[str, torch.Size]:
    """The head's tensors in place of the layers'. Its layer is like the last."""
    last = f"model.layers.{config['num_hidden_layers'] - 1}."
    renamed = {name.replace(last, "mtp.layers.0."): shape for name, shape in shapes.items()}
    head = {name: shape for name, shape in renamed.items() if not name.startswith("model.layers.")}
    width = config["hidden_size"]
    head["mtp.fc.weight"] = torch.Size([width, 2 * width])
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        head[f"mtp.{norm}.weight"] = torch.Size([width])
    return head


def small_tensor(name: str, shape: torch.Size, is_gemma: bool, random: np.random.Generator) -> np.ndarray:
    if name.endswith("A_log"):
        return np.log(random.uniform(1, 16, shape))
    if name.endswith("dt_bias"):
        return random.uniform(-7, -2, shape)
    if "conv1d" in name:
        return random.normal(0, 0.5, shape)
    if len(shape) > 1:
        return random.normal(0, WEIGHT_STD, shape)
    # Qwen's norms multiply by 1 + w, but for the gated one.
    return random.normal(float(is_gemma or "linear_attn.norm" in name), WEIGHT_STD, shape)


def write_sparse_checkpoint(config: dict[str, Any], folder: Path, random: np.random.Generator) -> str:
    """Returns the name of the model's class."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    if model.config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    if "mtp_num_hidden_layers" in config:
        shapes = mtp_shapes(shapes, config)
    (folder / "config.json").write_text(json.dumps(config | {"architectures": [type(model).__name__]}))

    entries = {}
    num_bytes = 0
    for name, shape in shapes.items():
        offsets = [num_bytes, num_bytes + 2 * math.prod(shape)]
        entries[name] = {"dtype": "F16", "shape": list(shape), "data_offsets": offsets}
        num_bytes = offsets[1]
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    path = folder / "model.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + num_bytes)

    is_gemma = config["model_type"].startswith("gemma")
    for name, shape in shapes.items():
        offset = 8 + len(header) + entries[name]["data_offsets"][0]
        tensor = np.memmap(path, np.float16, "r+", offset=offset, shape=tuple(shape))
        if tensor.size <= SMALL_TENSOR_VALUES:
            tensor[...] = small_tensor(name, shape, is_gemma, random)
            continue
        rows = tensor.reshape(-1, shape[-1])[::ROW_STRIDE]
        rows[...] = random.normal(0, EMBEDDING_STD if "embed_tokens" in name else WEIGHT_STD, rows.shape)
    return type(model).__name__


def read_header(path: Path) -> Header:
    with path.open("rb") as file:
        return parse(file.read(HEADER_BYTES), path)


def add_cut_vocabulary(writer: Any, source: Path, vocab_size: int) -> None:
    """Keeps special tokens and Latin characters, and then the earliest tokens."""
    values = read_header(source).values
    tokens = values["tokenizer.ggml.tokens"]
    types = values["tokenizer.ggml.token_type"]

    def is_needed(token_id: int) -> bool:
        token = tokens[token_id]
        return types[token_id] != NORMAL_TOKEN or token == "▁" or (len(token) == 1 and token.isascii())

    ids = sorted(sorted(range(len(tokens)), key=is_needed, reverse=True)[:vocab_size])
    kept = {tokens[token_id] for token_id in ids}
    writer.add_token_list([tokens[token_id] for token_id in ids])
    writer.add_token_types([types[token_id] for token_id in ids])
    merges = values["tokenizer.ggml.merges"]
    writer.add_token_merges([merge for merge in merges if {*merge.split(" "), merge.replace(" ", "")} <= kept])
    for key, value in values.items():
        if key.startswith("tokenizer.") and key.endswith("_token_id"):
            writer.add_uint32(key, ids.index(value))
        elif key.startswith("tokenizer.") and isinstance(value, bool):
            writer.add_bool(key, value)
        elif key.startswith("tokenizer.") and isinstance(value, str):
            writer.add_string(key, value)


def convert(llama_cpp: Path, folder: Path, class_name: str, config: dict[str, Any], out: Path) -> None:
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    model_class = importlib.import_module("conversion").get_model_class(class_name)
    vocabulary = llama_cpp / "models" / f"ggml-vocab-{VOCABULARIES[config['model_type']]}.gguf"
    model_class.set_vocab = lambda model: add_cut_vocabulary(model.gguf_writer, vocabulary, config["vocab_size"])
    model_class.mtp_only = "mtp_num_hidden_layers" in config
    model_class.no_mtp = not model_class.mtp_only
    # Gemma's converter trims the embedding to the tokens that this file counts.
    vocab = {str(token_id): token_id for token_id in range(config["vocab_size"])}
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocab}, "added_tokens": []}))
    with torch.inference_mode():
        model_class(folder, importlib.import_module("gguf").LlamaFileType.MOSTLY_F16, out).write()


def fill_empty_rows(path: Path, random: np.random.Generator) -> None:
    for entry in read_header(path).entries:
        if math.prod(entry.shape) <= SMALL_TENSOR_VALUES:
            continue
        num_rows = math.prod(entry.shape[:-1])
        rows = np.memmap(path, np.uint8, "r+", offset=entry.offset, shape=(num_rows, entry.size // num_rows))
        rows = rows.view(f"V{SIZES[entry.kind][1]}")
        # Row 1 is empty. The converter may have moved the others, but in whole heads, so the first few have some.
        first = rows[: 64 * ROW_STRIDE]
        blocks = first[(first != first[1]).any(axis=1)].ravel()
        for start in range(0, num_rows, 4096):
            part = rows[start : start + 4096]
            part[...] = blocks[random.integers(len(blocks), size=part.shape)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="the config.json of a Qwen3.5 or Gemma 4 model")
    parser.add_argument("out", type=Path, metavar="GGUF")
    parser.add_argument("--layers", type=int, required=True, help="how many to keep")
    parser.add_argument("--llama-cpp", type=Path, required=True, metavar="FOLDER", help="its source")
    parser.add_argument("--llama-quantize", required=True, metavar="PATH")
    parser.add_argument("--type", default="Q4_K_M", help="for llama-quantize")
    parser.add_argument("--mtp-head", action="store_true", help="make only Qwen3.5's multi-token prediction head")
    options = parser.parse_args()

    config = cut_config(options.config, options.layers, options.mtp_head)
    if config["model_type"] not in VOCABULARIES:
        parser.error(f"{options.config} is a {config['model_type']}; supported: {', '.join(VOCABULARIES)}")
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory(dir=options.out.parent) as scratch:
        folder = Path(scratch)
        class_name = write_sparse_checkpoint(config, folder, random)
        convert(options.llama_cpp, folder, class_name, config, folder / "f16.gguf")
        subprocess.run([options.llama_quantize, folder / "f16.gguf", options.out, options.type], check=True)
    fill_empty_rows(options.out, random)


if __name__ == "__main__":
    main()
