"""Checks our GGUF tokenizers against the ids that llama.cpp's vocabulary files expect.

    python scripts/check_vocabularies.py LLAMA_CPP_SOURCE

`check_gguf.py` runs this too, and gives its tiny checkpoints the tokenizers that `write_tokenizer` makes.
"""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import tokenizers

from tokenmill.checkpoint.gguf import Gguf
from tokenmill.text.decoding import IncrementalDecoder
from tokenmill.text.tokenizer import Tokenizer

# The Makefile installs it here.
TOKENIZERS_1 = Path(sys.prefix) / "tokenizers-1"
CASE_SEPARATOR = "\n__ggml_vocab_test__\n"


@dataclass(frozen=True)
class Vocabulary:
    file_name: str
    template_name: str
    first_tokens: list[str]
    """What the tokenizer puts before a text."""
    end_tokens: set[str]
    tokenizer_config: dict[str, object]


VOCABULARIES = {
    "qwen35": Vocabulary(
        file_name="ggml-vocab-qwen35.gguf",
        template_name="Qwen3.5-4B.jinja",
        first_tokens=[],
        end_tokens={"<|endoftext|>", "<|im_end|>"},
        tokenizer_config={
            "tokenizer_class": "Qwen3_5Tokenizer",
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
            "add_bos_token": False,
        },
    ),
    "gemma4": Vocabulary(
        file_name="ggml-vocab-gemma-4.gguf",
        template_name="google-gemma-4-31B-it.jinja",
        first_tokens=["<bos>"],
        end_tokens={"<eos>", "<turn|>", "<|tool_response>"},
        tokenizer_config={
            "tokenizer_class": "GemmaTokenizer",
            "bos_token": "<bos>",
            "eos_token": "<eos>",
            "pad_token": "<pad>",
            "unk_token": "<unk>",
            "mask_token": "<mask>",
            "boi_token": "<|image>",
            "eoi_token": "<image|>",
            "image_token": "<|image|>",
            "boa_token": "<|audio>",
            "eoa_token": "<audio|>",
            "audio_token": "<|audio|>",
        },
    ),
}
# llama.cpp's qwen35 file has Qwen2's tokens under Qwen3.5's word rule, and only padding where these belong.
QWEN_SPECIAL_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
QWEN_PLAIN_TOKENS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]


def check_vocabularies(source: Path) -> bool:
    """Prints a line for each vocabulary under each line of the tokenizers library. Returns whether all passed."""
    if not TOKENIZERS_1.is_dir():
        sys.exit(f"{TOKENIZERS_1} is missing. Run `make test` once to install it.")
    command = [sys.executable, __file__, str(source), "--this-version"]
    environments = [dict(os.environ), os.environ | {"PYTHONPATH": str(TOKENIZERS_1)}]
    exit_codes = [subprocess.run(command, env=environment).returncode for environment in environments]
    return not any(exit_codes)


def write_tokenizer(name: str, source: Path, folder: Path) -> None:
    """Writes a vocabulary and its family's chat template as the files of a Hugging Face tokenizer.

    The converter knows a word rule only by the ids of a test text, so it takes this qwen35 for qwen2.
    """
    vocabulary = VOCABULARIES[name]
    definition = json.loads(Gguf.open(source / "models" / vocabulary.file_name).tokenizer()[0])
    config = dict(vocabulary.tokenizer_config)
    if name == "qwen35":
        _replace_padding(definition)
    special = [added["content"] for added in definition["added_tokens"] if added["special"]]
    config["extra_special_tokens"] = [token for token in special if token not in config.values()]

    folder.mkdir(parents=True, exist_ok=True)
    tokenizers.Tokenizer.from_str(json.dumps(definition)).save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))
    template = source / "models" / "templates" / vocabulary.template_name
    (folder / "chat_template.jinja").write_bytes(template.read_bytes())


def _replace_padding(definition: dict) -> None:
    padding = [added for added in definition["added_tokens"] if added["content"].startswith("[PAD")]
    ids = definition["model"]["vocab"]
    for added in padding:
        del ids[added["content"]]
        definition["added_tokens"].remove(added)
    for added, spelling in zip(padding, QWEN_SPECIAL_TOKENS + QWEN_PLAIN_TOKENS, strict=False):
        definition["added_tokens"].append(added | {"content": spelling, "special": spelling in QWEN_SPECIAL_TOKENS})


def _faults(vocabulary: Vocabulary, path: Path) -> tuple[int, list[str]]:
    """The number of texts, and what went wrong."""
    checkpoint = Gguf.open(path)
    tokenizer = Tokenizer(checkpoint)
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(CASE_SEPARATOR).split(CASE_SEPARATOR)
    lines = Path(f"{path}.out").read_text().splitlines()
    faults = []
    for text, line in zip(texts, lines, strict=True):
        expected = [int(token) for token in line.split()]
        encoded = tokenizer.encode(text)
        if encoded != expected:
            faults.append(f"{text!r} is encoded as {encoded}, not {expected}")
        decoder = IncrementalDecoder(tokenizer)
        streamed = "".join(decoder.add(token, skip_special=True) for token in expected) + decoder.flush()
        if streamed != text:
            faults.append(f"{text!r} is decoded as {streamed!r}")

    first_tokens = [tokenizer.pieces.spelling(token) for token in tokenizer.encode("", add_special_tokens=True)]
    if first_tokens != vocabulary.first_tokens:
        faults.append(f"a text starts with {first_tokens}, not {vocabulary.first_tokens}")
    end_ids = checkpoint.document("generation_config.json").values["eos_token_id"]
    end_tokens = {tokenizer.pieces.spelling(token) for token in end_ids}
    if end_tokens != vocabulary.end_tokens:
        faults.append(f"a reply ends at {end_tokens}, not {vocabulary.end_tokens}")
    return len(texts), faults


def _check_this_version(source: Path) -> bool:
    passed = True
    for name, vocabulary in VOCABULARIES.items():
        num_texts, faults = _faults(vocabulary, source / "models" / vocabulary.file_name)
        verdict = "FAILED" if faults else "ok"
        print(f"{verdict}: vocabulary {name}, {num_texts} texts, tokenizers {tokenizers.__version__}", flush=True)
        for fault in faults:
            print(f"  {fault:.300}")
        passed = passed and not faults
    return passed


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    check = _check_this_version if "--this-version" in sys.argv else check_vocabularies
    sys.exit(0 if check(Path(sys.argv[1])) else 1)
