"""The checkpoints that scripts/check_gguf.py has llama.cpp convert and quantize."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass

import gguf
from check_vocabularies import write_tokenizer
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from support import checkpoints, gemma_checkpoints, gguf_mixes, mmprojs, qwen_checkpoints, vision
from support.programs import TOLERANCE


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
    # K-quants need rows of 256 weights.
    config = {"hidden_size": 256, "intermediate_size": 512, "tie_word_embeddings": True} | config

    def save(folder, llama_cpp):
        if family.startswith("qwen3_5"):
            # transformers gives these Qwen's word rule whatever their files say, so they need Qwen's vocabulary.
            checkpoints.save(folder, family, **{"vocab_size": 151_680} | config)
            write_tokenizer("qwen35", llama_cpp.source, folder)
            return
        tokenizer = gpt2_tokenizer(llama_cpp)
        checkpoints.save(folder, family, tokenizer=lambda: tokenizer, **{"vocab_size": 50_304} | config)
        names = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(names))

    return save


def qwen_saver(family, **changes):
    config = qwen_checkpoints.FAMILIES[family.removesuffix("_text")]
    # The released sizes of heads. A block of 256 columns of a delta rule's output projection then spans two.
    wider = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 2}
    wider |= {"linear_num_value_heads": 6, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
    config = config | {key: value for key, value in wider.items() if key in config} | {"num_attention_heads": 16}
    # Rounded activations must not be amplified, and may swap only experts that have little weight.
    config["output_scale"] = 0.1
    if "num_experts" in config:
        config["num_experts_per_tok"] = config["num_experts"] - 1
    return saver(family, **config | changes)


def gemma_tokenizer():
    """The converter takes any that falls back on bytes, and drops the embedding's rows beyond it."""
    tokenizer = checkpoints.sentencepiece()
    num_unused = checkpoints.VOCABULARY - tokenizer.get_vocab_size()
    tokenizer.add_tokens([f"<unused{number}>" for number in range(num_unused)])
    return tokenizer


def gemma_saver(family, config, **changes):
    # More heads, not wider ones: Gemma does not scale its scores, and sharper attention magnifies all rounding.
    wider = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8}
    if config.get("hidden_size_per_layer_input"):
        wider["hidden_size_per_layer_input"] = 256
    if config.get("enable_moe_block"):
        # As in the 26B-A4B, these are no multiples of 256, so the down matrices fall back to other types.
        wider |= {"intermediate_size": 288, "moe_intermediate_size": 96}

    def save(folder, llama_cpp):
        checkpoints.save(folder, family, tokenizer=gemma_tokenizer, **config | wider | changes)

    return save


def vision_case(family, **config):
    """Also converts the tower, and compares the logits for a conversation with images."""

    def save(folder, llama_cpp):
        if family.startswith("gemma4"):
            tokenizer = checkpoints.sentencepiece()
            # As Gemma's own, it puts no space before a text.
            tokenizer.normalizer = normalizers.Replace(" ", "▁")
            vision.save(folder, family, tokenizer, **config)
            return
        if family.startswith("qwen3_5"):
            write_tokenizer("qwen35", llama_cpp.source, folder)
            vision.save(folder, family, Tokenizer.from_file(str(folder / "tokenizer.json")), vocab_size=151_680)
        else:
            vision.save(folder, family, gpt2_tokenizer(llama_cpp), vocab_size=50_304, **config)
        checkpoints.edit_json(folder / "tokenizer_config.json", bos_token="<|endoftext|>", eos_token="<|endoftext|>")

    def check_mmproj(folder, converted, llama_cpp, report):
        settings = {"max_image_tokens": 70} if family.startswith("gemma4") else {}
        # An mmproj file lacks Qwen's limits on an image's size, so the releases' are taken.
        size = {"size": vision.MMPROJ_QWEN_SIZE} if family.startswith("qwen") else {}
        inputs = vision.their_inputs(folder, vision.TURNS, **size)

        def convert(kind):
            return llama_cpp.convert(folder, folder.parent / f"mmproj-{kind}.gguf", "--mmproj", "--outtype", kind)

        def ask(mmproj):
            return vision.SeeingLLM(converted, mmproj=str(mmproj), **settings).ask(vision.TURNS)[0]

        for kind in ("f16", "bf16"):
            result = ask(convert(kind))
            [choice] = result.choices
            error = vision.worst_errors(choice, vision.their_logprobs(folder, inputs, choice.token_ids)).max()
            is_right = result.prompt_token_ids == vision.engine_token_ids(folder, inputs) and error <= TOLERANCE
            report.note(f"{family} mmproj {kind}", is_right, f"log probabilities' error {error:.1e}, limit {TOLERANCE}")

        quantized = convert("q8_0")
        dequantized = mmprojs.dequantize(quantized, folder.parent / "mmproj-dequantized.gguf")
        is_same = ask(quantized).choices == ask(dequantized).choices
        report.note(f"{family} mmproj q8_0", is_same, "bit for bit against its own weights in float32")

    return Case(save=save, mixes=(), check_more=check_mmproj)


_CLIPPED_TOWER = {"use_clipped_linears": True, "standardize": False}
_GEMMA_SIZES = gemma_checkpoints.SIZES
_FUSED = ("--fuse-gate-up-exps", "--fuse-qkv")
# GGUF's blocks of NVFP4 have 64 weights.
_GEMMA_FOR_NVFP4 = {"top_k_experts": 8, "intermediate_size": 320, "moe_intermediate_size": 64}
_QWEN_ROUTING = {"num_experts_per_tok": 2, "output_scale": 1}
CASES = {
    "qwen3_5": Case(save=qwen_saver("qwen3_5")),
    "qwen3_5_text": Case(save=qwen_saver("qwen3_5_text"), converter_flags=("--no-mtp", "--fuse-qkv"), mixes=()),
    "qwen3_5_moe": Case(save=qwen_saver("qwen3_5_moe")),
    "qwen3_5_moe_fused": Case(save=qwen_saver("qwen3_5_moe"), converter_flags=_FUSED),
    # Float files can route as the releases do, to a few experts whose outputs are not damped.
    "routing_qwen3_5_moe": Case(save=qwen_saver("qwen3_5_moe", **_QWEN_ROUTING), mixes=()),
    "routing_qwen3_next": Case(save=qwen_saver("qwen3_next", **_QWEN_ROUTING), mixes=()),
    "routing_qwen3_vl_moe": Case(save=qwen_saver("qwen3_vl_moe", moe_intermediate_size=96, **_QWEN_ROUTING), mixes=()),
    "routing_gemma4": Case(save=gemma_saver("gemma4", _GEMMA_SIZES["26B-A4B"], top_k_experts=2), mixes=()),
    "qwen3_next": Case(save=qwen_saver("qwen3_next", tie_word_embeddings=False), mixes=("Q4_K_M", "Q8_0")),
    "qwen3_vl": Case(save=qwen_saver("qwen3_vl")),
    # Released experts are transposed, which their shape shows only if they are not square.
    "qwen3_vl_moe": Case(save=qwen_saver("qwen3_vl_moe", moe_intermediate_size=512)),
    "gemma4_e2b": Case(save=gemma_saver("gemma4", _GEMMA_SIZES["E2B"]), mixes=("Q4_K_M", "Q4_0", "Q8_0")),
    "gemma4_e2b_fused": Case(save=gemma_saver("gemma4", _GEMMA_SIZES["E2B"]), converter_flags=_FUSED, mixes=()),
    "gemma4_12b": Case(save=gemma_saver("gemma4_unified", gemma_checkpoints.FAMILIES["gemma4_unified"])),
    # All experts are chosen, or rounding in six layers would change many tokens' choice. See routing_gemma4.
    "gemma4_26b_a4b": Case(save=gemma_saver("gemma4", _GEMMA_SIZES["26B-A4B"], top_k_experts=8)),
    "gemma4_31b": Case(save=gemma_saver("gemma4", _GEMMA_SIZES["31B"], tie_word_embeddings=False)),
    # All experts are chosen here too.
    "gemma4_text": Case(
        save=gemma_saver("gemma4_text", gemma_checkpoints.FAMILIES["gemma4"], top_k_experts=8), converter_flags=_FUSED
    ),
    "mmproj_gemma3": vision_case("gemma3"),
    "mmproj_gemma4": vision_case("gemma4", **_GEMMA_SIZES["26B-A4B"], num_kv_shared_layers=0),
    "mmproj_gemma4_e2b": vision_case(
        "gemma4",
        **_GEMMA_SIZES["E2B"],
        **dict.fromkeys(gemma_checkpoints.EXPERTS) | {"enable_moe_block": False},
        vision_config=_CLIPPED_TOWER,
    ),
    "mmproj_gemma4_unified": vision_case("gemma4_unified", audio_config={}),
    "mmproj_qwen3_5": vision_case("qwen3_5"),
    "mmproj_qwen3_vl": vision_case("qwen3_vl"),
    "mmproj_qwen3_vl_moe": vision_case("qwen3_vl_moe", moe_intermediate_size=96),
    "types_gemma4": Case(
        save=gemma_saver("gemma4", _GEMMA_SIZES["26B-A4B"], num_experts=2, top_k_experts=2),
        mixes=gguf_mixes.MIXES,
        quantizer_flags=gguf_mixes.with_importance,
    ),
    "types_qwen3_5_moe": Case(save=qwen_saver("qwen3_5_moe"), mixes=("IQ4_XS",), quantizer_flags=gguf_mixes.by_tensor),
    # Only with this flag does the converter keep FP8.
    "nvfp4_qwen3_5": Case(
        **gguf_mixes.in_nvfp4(qwen_saver("qwen3_5"), "modelopt"), converter_flags=("--outtype", "auto")
    ),
    "nvfp4_qwen3_5_moe": Case(**gguf_mixes.in_nvfp4(qwen_saver("qwen3_5_moe"), "compressed-tensors")),
    "nvfp4_gemma4": Case(
        **gguf_mixes.in_nvfp4(gemma_saver("gemma4", _GEMMA_SIZES["26B-A4B"], **_GEMMA_FOR_NVFP4), "modelopt")
    ),
}
