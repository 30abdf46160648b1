"""The checkpoints that scripts/check_gguf.py has llama.cpp convert and quantize."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass

import gguf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support import checkpoints, qwen_checkpoints


@dataclass(frozen=True, kw_only=True)
class Case:
    save: Callable
    """Takes an empty folder and the script's `LlamaCpp`, and writes a checkpoint there."""
    expected_logits: Callable = checkpoints.expected_logits
    converter_flags: tuple[str, ...] = ()
    is_quantized: bool = False
    """Whether the checkpoint is, so that the converter's file is too."""
    mixes: tuple[str, ...] = ("Q4_K_M",)
    quantizer_flags: Callable = lambda converted, mix: ()
    check_more: Callable | None = None
    """Takes the checkpoint's folder, the converted file, and the script's `LlamaCpp` and `Report`."""


@functools.cache
def gpt2_tokenizer(llama_cpp):
    """The converter refuses a tokenizer that it does not recognise, and this is among the smallest that it does."""
    fields = gguf.GGUFReader(llama_cpp.source / "models/ggml-vocab-gpt-2.gguf").fields
    tokens = fields["tokenizer.ggml.tokens"].contents()
    merges = [tuple(pair.split(" ")) for pair in fields["tokenizer.ggml.merges"].contents()]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def saver(family, **config):
    """K-quants need rows of 256 weights."""

    def save(folder, llama_cpp):
        tokenizer = gpt2_tokenizer(llama_cpp)
        sizes = {"vocab_size": 50_304, "hidden_size": 256, "intermediate_size": 512, "tie_word_embeddings": True}
        checkpoints.save(folder, family, tokenizer=lambda: tokenizer, **sizes | config)
        names = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(names))

    return save


def qwen_saver(family, **changes):
    config = qwen_checkpoints.FAMILIES[family.removesuffix("_text")]
    # The released sizes of heads. A block of 256 columns of a delta rule's output projection then spans two.
    wider = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 2}
    wider |= {"linear_num_value_heads": 6, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
    config = config | {key: value for key, value in wider.items() if key in config} | {"num_attention_heads": 16}
    return saver(family, **config | changes)


_FUSED = ("--fuse-gate-up-exps", "--fuse-qkv")
CASES = {
    "qwen3_5": Case(save=qwen_saver("qwen3_5", tie_word_embeddings=False), mixes=("Q4_K_M", "Q8_0")),
    "qwen3_5_text": Case(save=qwen_saver("qwen3_5_text"), converter_flags=("--no-mtp", "--fuse-qkv"), mixes=()),
    "qwen3_5_moe": Case(save=qwen_saver("qwen3_5_moe")),
    "qwen3_5_moe_fused": Case(save=qwen_saver("qwen3_5_moe"), converter_flags=_FUSED),
    "qwen3_next": Case(save=qwen_saver("qwen3_next")),
    "qwen3_vl": Case(save=qwen_saver("qwen3_vl")),
    # Released experts are transposed, which their shape shows only if they are not square.
    "qwen3_vl_moe": Case(save=qwen_saver("qwen3_vl_moe", moe_intermediate_size=512)),
}
