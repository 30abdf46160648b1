"""The tokens with which a code model is asked to fill a gap."""

from tokenmill.errors import InvalidRequestError
from tokenmill.text.tokenizer import Tokenizer

# Before the prefix, before the suffix, and before the reply.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),
)
# A gap ends as it did in pre-training, which a chat model's end tokens may leave out.
_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<file_sep>", "<|file_separator|>")


class Infill:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        known = [words for words in _MARKERS if all(tokenizer.added_id(word) is not None for word in words)]
        self._markers = known[0] if known else ()
        words = (*self._markers, *_ENDS) if known else ()
        tokenizer.protect(words)
        self.end_tokens = frozenset(token for token in map(tokenizer.added_id, words) if token is not None)

    def render(self, prefix: object, suffix: str) -> str:
        """Text for `Tokenizer.encode`. A file that spells a special token cannot end the gap's frame."""
        if not self._markers:
            raise InvalidRequestError("needs a model with fill-in-the-middle tokens", "suffix", "unsupported_parameter")
        if not isinstance(prefix, str):
            raise InvalidRequestError("needs the prompt to be text", "suffix")
        before, gap, after = map(self._tokenizer.arm, self._markers)
        return before + prefix + gap + suffix + after
