"""The rules of GGUF's tokenizers, on vocabularies of our own. scripts/check_vocabularies.py tries real ones."""

import json
from types import SimpleNamespace

import pytest

from tokenmill.checkpoint.gguf.vocabulary import Vocabulary
from tokenmill.json_config import Config
from tokenmill.text.decoding import IncrementalDecoder
from tokenmill.text.pieces import _BYTE_OF
from tokenmill.text.tokenizer import Tokenizer

NORMAL, CONTROL, USER_DEFINED, BYTE = 1, 3, 4, 6
ACUTE = "\u0301"


def load(kinds, **metadata):
    values = {"tokens": list(kinds), "token_type": list(kinds.values()), **metadata}
    file = {"general.architecture": "qwen2"} | {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    vocabulary = Vocabulary(Config(file, ""))
    checkpoint = SimpleNamespace(
        tokenizer=lambda: (json.dumps(vocabulary.tokenizer()), "file"),
        document=lambda name, required: Config(vocabulary.config(), ""),
    )
    return vocabulary, Tokenizer(checkpoint)


def pieces(tokenizer, text, **options):
    return [tokenizer.pieces[token].decode(errors="replace") for token in tokenizer.encode(text, **options)]


def byte_level(rule, **metadata):
    """Merges an accent, and then a letter with its accent."""
    letter_of = {byte: letter for letter, byte in _BYTE_OF.items()}
    first, second = (letter_of[byte] for byte in ACUTE.encode())
    merged = [first + second, f"q{first}{second}", f"!{first}{second}"]
    merges = [f"{first} {second}", f"q {merged[0]}", f"! {merged[0]}"]
    return load(dict.fromkeys([*_BYTE_OF, *merged], NORMAL), model="gpt2", pre=rule, merges=merges, **metadata)[1]


@pytest.fixture(scope="module")
def gemma():
    kinds = dict.fromkeys(["<eos>", "<bos>", "<turn|>"], CONTROL)
    kinds |= dict.fromkeys(["<|tool_response>", '<|"|>', "<added>"], USER_DEFINED)
    kinds |= {f"<0x{byte:02X}>": BYTE for byte in range(256)}
    kinds |= dict.fromkeys(["a", "b", "c", "▁", "\n", "ab", "bc", "▁a", "\n\n", "</s>"], NORMAL)
    # The scores are all equal in real files, so they would put "ab" first.
    merges = ["b c", "a b", "▁ a", "\n \n"]
    scores = [-1000.0] * len(kinds)
    return load(
        kinds, model="gemma4", merges=merges, scores=scores, eos_token_id=0, bos_token_id=1, add_bos_token=False
    )


def test_qwen35_counts_a_combining_mark_as_a_letter():
    assert pieces(byte_level("qwen35"), f"q{ACUTE} !!{ACUTE}") == [f"q{ACUTE}", " ", "!", "!", ACUTE]
    assert pieces(byte_level("qwen2"), f"q{ACUTE} !!{ACUTE}") == ["q", ACUTE, " ", "!", f"!{ACUTE}"]


def test_qwen35_composes_characters_only_if_the_file_says_so():
    assert pieces(byte_level("qwen35"), f"e{ACUTE}") == ["e", ACUTE]
    composing = byte_level("qwen35", **{"normalizer.nfc": True})
    assert composing.encode(f"e{ACUTE}") == composing.encode("\u00e9")


def test_gemma4_merges_in_the_files_order_and_adds_no_space(gemma):
    assert pieces(gemma[1], "abc a\n\n\n") == ["a", "bc", " a", "\n\n", "\n"]


def test_gemma4_starts_with_bos_whatever_the_file_says(gemma):
    assert pieces(gemma[1], "a", add_special_tokens=True) == ["<bos>", "a"]


def test_gemma4_streams_a_leading_space_and_characters_that_it_spells_in_bytes(gemma):
    tokenizer = gemma[1]
    decoder = IncrementalDecoder(tokenizer)
    assert [decoder.add(token, True) for token in tokenizer.encode(" a鬱")] == [" a", "", "", "鬱"]


def test_gemma4_ends_at_a_turns_end_and_before_a_tools_result(gemma):
    vocabulary, tokenizer = gemma
    assert list(map(tokenizer.pieces.spelling, vocabulary.end_tokens())) == ["<eos>", "<turn|>", "<|tool_response>"]


def test_gemma4s_markers_are_control_tokens_as_in_its_safetensors_release(gemma):
    tokenizer = gemma[1]
    assert tokenizer.control_spellings == {"<eos>", "<bos>", "<turn|>", "<|tool_response>", '<|"|>'}
    assert len(tokenizer.encode('<|"|>')) == 5
