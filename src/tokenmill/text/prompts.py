"""Turns any kind of prompt into token ids."""

from array import array
from collections.abc import Callable, Iterable

from tokenmill.errors import InvalidRequestError, TooLongError
from tokenmill.params import Conversation, Prompt, Shown, ShownTile
from tokenmill.text.infill import Infill
from tokenmill.text.memo import Memo
from tokenmill.text.template import ChatTemplate
from tokenmill.text.tokenizer import Tokenizer

# Tokenizing takes over a hundred times its text in memory, so longer text is first measured in slices.
_SLICE_CHARACTERS = 1 << 16
_MEMO_BYTES = 16 << 20


def check_token_ids(tokens: Iterable[object], vocabulary: int, field: str) -> None:
    for token in tokens:
        if type(token) is not int or not 0 <= token < vocabulary:
            raise InvalidRequestError(f"{token!r:.40} is not a token id from 0 to {vocabulary - 1}", field)


def _place_tiles(tokens: list[int], tiles: list[ShownTile]) -> list[tuple[int, ShownTile]]:
    if not tiles:
        return []
    positions = [position for position, token in enumerate(tokens) if token == tiles[0].token_id]
    if len(positions) != sum(tile.num_tokens for tile in tiles):
        raise InvalidRequestError("the model's chat template writes image tokens of its own", "messages")
    placed = []
    num_placed = 0
    for tile in tiles:
        placed.append((positions[num_placed], tile))
        num_placed += tile.num_tokens
    return placed


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, vocabulary: int, context: int) -> None:
        self.infill = Infill(tokenizer)
        self._tokenizer = tokenizer
        self._template = template
        self._vocabulary = vocabulary
        self._context = context
        self._turns = Memo(_MEMO_BYTES)

    def encode(self, prompt: Prompt, scope: bytes = b"") -> list[int]:
        """Turns that were encoded before in the same `scope` are not encoded again."""
        return self.encode_showing(prompt, scope)[0]

    def encode_showing(self, prompt: Prompt, scope: bytes) -> tuple[list[int], list[tuple[int, ShownTile]]]:
        """Also returns each tile of a picture, with where it starts."""
        pictures: list[Shown] = []
        if isinstance(prompt, Conversation):
            if isinstance(prompt.messages, list | tuple) and len(prompt.messages) > self._context:
                raise TooLongError(len(prompt.messages), self._context, exact=False)
            armed, pictures = self._template.render(prompt, self._context, scope)
            if prompt.add_special_tokens:
                tokens = self._encode(armed, str, True)
            else:
                tokens = self._encode_turns(armed, scope)
        elif prompt.suffix:
            tokens = self._encode(self.infill.render(prompt.content, prompt.suffix), str, prompt.add_special_tokens)
        elif isinstance(prompt.content, str):
            tokens = self._encode(prompt.content, self._tokenizer.arm, prompt.add_special_tokens)
        else:
            tokens = list(prompt.content)
            check_token_ids(tokens, self._vocabulary, "prompt")
        check_token_ids([max(tokens, default=0)], self._vocabulary, "prompt")
        return tokens, _place_tiles(tokens, [tile for picture in pictures for tile in picture.tiles])

    def _encode(self, text: str, arm: Callable[[str], str], add_special_tokens: bool) -> list[int]:
        self._refuse_if_far_too_long(text, arm)
        return self._tokenizer.encode(arm(text), add_special_tokens)

    def _encode_turns(self, armed: str, scope: bytes) -> list[int]:
        turns = self._tokenizer.cut(armed)
        keys = [Memo.key(scope, turn.encode(errors="surrogatepass")) for turn in turns]
        known = {key: data for key in keys if (data := self._turns.get(key)) is not None}
        new = [(key, turn) for key, turn in dict(zip(keys, turns, strict=True)).items() if key not in known]
        least = 0
        while new:
            batch = []
            size = 0
            while new and size < _SLICE_CHARACTERS:
                batch.append(new.pop())
                size += len(batch[-1][1])
            self._refuse_if_far_too_long(batch[-1][1], str)
            for (key, _), tokens in zip(batch, self._tokenizer.encode_each([turn for _, turn in batch]), strict=True):
                self._turns.put(key, known.setdefault(key, array("I", tokens).tobytes()))
                least += len(tokens)
            if new and least > self._context + _SLICE_CHARACTERS:
                raise TooLongError(least, self._context, exact=False)
        joined = array("I", b"".join(known[key] for key in keys))
        if len(joined) > self._context + 4 * _SLICE_CHARACTERS:
            raise TooLongError(len(joined), self._context)
        return joined.tolist()

    def _refuse_if_far_too_long(self, text: str, arm: Callable[[str], str]) -> None:
        least = 0
        if len(text) > 4 * _SLICE_CHARACTERS:
            for start in range(0, len(text), _SLICE_CHARACTERS):
                # A cut adds a few tokens at most, so a prompt that is refused here is surely too long.
                least += len(self._tokenizer.encode(arm(text[start : start + _SLICE_CHARACTERS]))) - 32
                if least > self._context:
                    raise TooLongError(least, self._context, exact=False)
