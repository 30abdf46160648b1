"""A tokenizer for a config that comes with none: a byte-level BPE of the right size, with a ChatML template."""

import itertools
import string
from collections.abc import Iterator

import msgspec

from tokenmill.errors import CheckpointError

_START = "<|im_start|>"
_END = "<|im_end|>"
_SPACE = "Ġ"
_NUM_BYTES = 256

TOKENIZER_CONFIG = {
    "eos_token": _END,
    "chat_template": (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
}


def made_up_tokenizer(vocab_size: int) -> str:
    """As tokenizer.json. After the bytes come all short strings of letters, so prose takes 2 to 3 letters a token."""
    num_words = vocab_size - _NUM_BYTES - 2
    if num_words < 0:
        raise CheckpointError(f"vocab_size is {vocab_size}, but a model with no tokenizer needs {_NUM_BYTES + 2}.")
    words = list(itertools.islice(_words(), num_words))
    pieces = [*_byte_pieces(), *words, _START, _END]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": token, "content": pieces[token], "special": True, **flags}
            for token in (vocab_size - 2, vocab_size - 1)
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {piece: token for token, piece in enumerate(pieces)},
            "merges": [f"{word[:-1]} {word[-1]}" for word in words],
        },
    }
    return msgspec.json.encode(tokenizer).decode()


def _byte_pieces() -> list[str]:
    """Byte-level BPE spells each byte that is not a printable character as one from U+0100 on."""
    stand_ins = itertools.count(_NUM_BYTES)
    printable = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {0xAD}
    return [chr(byte if byte in printable else next(stand_ins)) for byte in range(_NUM_BYTES)]


def _words() -> Iterator[str]:
    """Shortest first, so that each is an earlier piece and one more letter."""
    letters = string.ascii_lowercase
    for length in itertools.count(2):
        for word in itertools.product(_SPACE + letters, *[letters] * (length - 1)):
            yield "".join(word)
