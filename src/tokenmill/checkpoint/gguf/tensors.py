"""Finds Llama's tensors under llama.cpp's names, and undoes what its converter did to them."""

import math
import re
from pathlib import Path

import numpy as np

from tokenmill.arrays import Array, to_float32
from tokenmill.checkpoint.gguf.blocks import BLOCKS, FP8, SCALED_TYPES, SIZES
from tokenmill.checkpoint.gguf.config import ROPE_TENSORS
from tokenmill.checkpoint.weights import FLOATS, Entry, Weights, rename_tensor
from tokenmill.json_config import Config
from tokenmill.models.families.gguf import GgufFormat
from tokenmill.stored import E4M3, Coded, Rows, Stored

_TENSOR_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_proj": "ffn_gate_exps",
    "mlp.experts.up_proj": "ffn_up_exps",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
}
_BLOCK_TENSOR = re.compile(r"blk\.(\d+)\.(.+)\.\w+")
# Beside those of a layer, in a block of a multi-token prediction (MTP) head.
_MTP_MODULES = ("eh_proj", "enorm", "hnorm", "embed_tokens", "shared_head_head", "shared_head_norm")

# We scale activations and KV ourselves.
_ACTIVATION_SCALE = re.compile(r".+\.input_scale|blk\.\d+\.(attn_k\.k_scale|attn_v\.v_scale)")


class GgufWeights(Weights):
    def __init__(self, place: Path, entries: list[Entry], gguf: GgufFormat, config: Config) -> None:
        self.tiles_value_heads = gguf.tiles_value_heads
        self._gguf = gguf
        self._tensor_names = {**_TENSOR_NAMES, **gguf.tensor_names}
        num_layers = config.count("num_hidden_layers")
        self._mtp_blocks = range(num_layers, num_layers + config.count("mtp_num_hidden_layers", 0, least=0))
        self._mtp_modules = {*self._tensor_names.values(), *(f"nextn.{module}" for module in _MTP_MODULES)}
        # These are part of their matrices, and no layer sees them.
        names = {_scale_name(entry) for entry in entries if entry.kind in SCALED_TYPES}
        self._scales = {entry.name: entry for entry in entries if entry.name in names}
        super().__init__(place, [entry for entry in entries if entry.name not in names])
        self._head_size = config.count("head_dim")
        num_heads = config.count("num_attention_heads")
        num_kv_heads = config.count("num_key_value_heads", num_heads)
        self._num_rotated_rows = (num_heads + num_kv_heads) * self._head_size

    def matrix(self, module: str, rows: int, columns: int) -> Stored:
        # A matrix of one row may be stored as a vector.
        if rows == 1 and len(self.peek(f"{module}.weight").shape) == 1:
            return self._stored(f"{module}.weight", columns)
        stored = super().matrix(module, rows, columns)
        if self._is_interleaved(module):
            return stored.select(self._deinterleaved_rows(rows))
        return stored

    def numbers(self, name: str, *shape: int) -> Array:
        # A depthwise convolution is stored without its axis of one input channel.
        if len(shape) == 3 and shape[1] == 1:
            return super().numbers(name, shape[0], shape[2]).reshape(shape)
        values = super().numbers(name, *shape)
        if name.endswith(".A_log"):
            return self._log_rates(name, values)
        if self._gguf.norm_offset and name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight"):
            return values - self._gguf.norm_offset
        if self._is_interleaved(name.removesuffix(".bias")):
            return values[self._deinterleaved_rows(len(values))]
        return values

    def _log_rates(self, name: str, rates: Array) -> Array:
        """The file has -exp(A_log)."""
        if rates.max() > 0:
            raise self.peek(name).fault("is damaged: a rate of decay is above zero")
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(-rates))

    def _is_interleaved(self, module: str) -> bool:
        return self._gguf.interleaves_rope and module.endswith((".q_proj", ".k_proj", ".qkv_proj"))

    def _deinterleaved_rows(self, num_rows: int) -> Rows:
        """In a fused tensor, the values' rows come last and stay as they are."""
        rotated, rest = np.split(np.arange(num_rows), [self._num_rotated_rows])
        halves = rotated.reshape(-1, self._head_size // 2, 2).swapaxes(1, 2)
        return np.concatenate([halves.ravel(), rest])

    def _stored(self, name: str, *shape: int) -> Stored:
        entry = self.entry(name, SIZES, *shape)
        if entry.kind in FLOATS:
            return super()._stored(name, *shape)
        num_rows = math.prod(shape[:-1])
        scale = self._scales.get(_scale_name(entry))
        num_copies = math.prod(shape[:-2])
        if scale and (scale.kind not in FLOATS or scale.shape != (num_copies,)):
            raise scale.fault(f"is {scale.kind} {scale.shape}, but should be {num_copies} floats")

        def read(rows: Rows) -> Array | Coded:
            data = entry.map().reshape(num_rows, -1)[rows]
            row_scales = np.ones(len(rows), np.float32)
            if scale:
                row_scales = to_float32(scale.map())[rows // (num_rows // num_copies)]
            if entry.kind == FP8:
                with np.errstate(all="ignore"):
                    return np.asarray(E4M3[data] * row_scales[:, None])
            return BLOCKS[entry.kind].decode(data, row_scales)

        if entry.kind == FP8:
            return Stored(name=entry.name, rows=num_rows, columns=shape[-1], scheme="float32", read=read, origin="FP8")
        scheme = BLOCKS[entry.kind].scheme
        return Stored(name=entry.name, rows=num_rows, columns=shape[-1], scheme=scheme, read=read, origin=entry.kind)

    def _own_name(self, name: str) -> str:
        name = name.replace(".self_attn.sinks", ".attn_sinks.weight")
        return rename_tensor(name, self._tensor_names).replace("model.layers.", "blk.", 1)

    def _is_spare(self, name: str) -> bool:
        """RoPE's factors have become part of the config, and an MTP head only drafts."""
        if _ACTIVATION_SCALE.fullmatch(name):
            return True
        match = _BLOCK_TENSOR.fullmatch(name)
        if match:
            return int(match[1]) in self._mtp_blocks and match[2] in self._mtp_modules
        return name in ROPE_TENSORS


def _scale_name(matrix: Entry) -> str:
    return matrix.name.removesuffix(".weight") + ".scale"
