"""Tokenizes the texts, and pairs of texts, that an embedder or a classifier reads whole."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tokenmill.checkpoint import Checkpoint
from tokenmill.errors import InvalidRequestError
from tokenmill.json_config import Config
from tokenmill.text.encoder import TextEncoder
from tokenmill.text.wordpiece import wordpiece_definition

# Tokenizing takes a hundred times its text in memory, so only this much of a text is read for each token that fits.
_CHARACTERS_PER_TOKEN = 64
_BATCH_CHARACTERS = 1 << 16
# Of a text with long runs of blanks or of unknown letters.
_SPARSE_CHARACTERS = 1 << 18
# Where a text is cut, its last tokens may differ from the whole text's.
_MARGIN = 32
# A text whose tokens are found again among those that frame it.
_PROBE = "a"
_FOREIGN_IDS = (
    "has token ids that this model's special tokens do not frame, so they may be another tokenizer's. Send text: "
    "in LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False. "
    "If they are this model's ids, start the server with --allow-token-ids"
)


class Passage(NamedTuple):
    tokens: list[int]
    second: int
    """Where the second segment starts, or the length if there is none."""
    is_truncated: bool = False


class BareText(NamedTuple):
    """With no special tokens around it."""

    tokens: list[int]
    is_truncated: bool


class _Frame:
    """The special tokens around one or two texts. The library would also frame every piece that it cut off."""

    def __init__(self, encoder: TextEncoder, texts: int) -> None:
        [bare] = encoder.encode_batch([_PROBE], add_special_tokens=False)
        [framed] = encoder.encode_batch([(_PROBE, _PROBE) if texts == 2 else _PROBE], add_special_tokens=True)
        self.around: list[list[int]] = [[] for _ in range(texts + 1)]
        self._typed = 0
        self._has_types = any(framed.type_ids)
        texts_passed = 0
        position = 0
        while position < len(framed.ids):
            if texts_passed < texts and framed.ids[position : position + len(bare.ids)] == bare.ids:
                texts_passed += 1
                position += len(bare.ids)
                continue
            self.around[texts_passed].append(framed.ids[position])
            if framed.type_ids[position] and texts_passed < texts:
                self._typed += 1
            position += 1

    def surrounds(self, tokens: list[int]) -> bool:
        """False if the model has no such tokens."""
        before = self.around[0]
        after = self.around[-1]
        if not 0 < len(before) + len(after) <= len(tokens):
            return False
        return tokens[: len(before)] == before and tokens[len(tokens) - len(after) :] == after

    def fit(self, texts: Sequence[BareText], field: str, limit: int, truncates: bool) -> Passage:
        """Of a pair, the longer text is cut first."""
        room = limit - sum(map(len, self.around))
        if room < len(texts):
            raise InvalidRequestError("leaves no room for any text", "truncate_prompt_tokens")
        parts = [text.tokens for text in texts]
        length = sum(map(len, parts))
        if length > room:
            if not truncates:
                raise too_long(length + limit - room, limit, field, paired=len(texts) == 2)
            parts = [part[:kept] for part, kept in zip(parts, _shares(list(map(len, parts)), room), strict=True)]
        passage = self._fill(parts)
        if not passage.tokens:
            raise InvalidRequestError("has no tokens", field)
        return passage._replace(is_truncated=length > room or any(text.is_truncated for text in texts))

    def _fill(self, parts: list[list[int]]) -> Passage:
        tokens = list(self.around[0])
        for part, after in zip(parts, self.around[1:], strict=True):
            start = len(tokens)
            tokens += part + after
        return Passage(tokens, start - self._typed if self._has_types else len(tokens))


class Passages:
    """A special token that a text spells is that token, as in sentence-transformers."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._inner = _load(checkpoint)
        self._single = _Frame(self._inner, 1)
        self._pair = _Frame(self._inner, 2)
        self.size = self._inner.vocab_size()
        saved = checkpoint.document("sentence_bert_config.json", required=False)
        _check_plain(saved)
        self._lower = saved.flag("do_lower_case")
        stated = saved.values.get("max_seq_length")
        stated = stated or checkpoint.document("tokenizer_config.json", required=False).values.get("model_max_length")
        self.longest: int | None
        if isinstance(stated, int | float) and 1 < stated < 2**31:
            self.longest = int(stated)
        else:
            self.longest = None
        """The most tokens that the model was meant for, if it says."""
        prompts = checkpoint.document("config_sentence_transformers.json", required=False)
        self._prompts = {name: prompts.section("prompts").text(name, "") for name in prompts.section("prompts").values}
        self._usual_prompt = self._prompts.get(prompts.text("default_prompt_name", ""), "")

    def prompt(self, name: str | None) -> str:
        if name is not None and name not in self._prompts:
            if self._prompts:
                known = f"it has {', '.join(self._prompts)}"
            else:
                known = "it has none"
            raise InvalidRequestError(f"is not one of this model's prompts; {known}", "prompt_name")
        if name is None:
            return self._usual_prompt
        return self._prompts[name]

    def encode(self, texts: Sequence[str], field: str, limit: int, truncates: bool, prompt: str = "") -> list[Passage]:
        return self.frame(self.read(texts, field, limit, prompt), field, limit, truncates)

    def read(
        self, texts: Sequence[str], field: str, limit: int, prompt: str, max_tokens: int | None = None
    ) -> Iterator[BareText]:
        """Each is cut to `max_tokens`. One that is far over the `limit` is read only far enough to show that."""
        for tokens in self._plain(texts, limit, field, prompt):
            kept = tokens[:max_tokens]
            yield BareText(tokens=kept, is_truncated=len(kept) < len(tokens))

    def frame(self, texts: Iterable[BareText], field: str, limit: int, truncates: bool) -> list[Passage]:
        return [self._single.fit([text], f"{field}[{index}]", limit, truncates) for index, text in enumerate(texts)]

    def frame_pairs(
        self, queries: Sequence[BareText], documents: Iterable[BareText], field: str, limit: int, truncates: bool
    ) -> list[Passage]:
        """There is one query, or one for each document."""
        pairs = zip(itertools.cycle(queries), documents)
        return [self._pair.fit(pair, f"{field}[{index}]", limit, truncates) for index, pair in enumerate(pairs)]

    def from_token_ids(self, tokens: list[int], field: str, limit: int, truncates: bool, trusted: bool) -> Passage:
        """Another tokenizer's ids would give a meaningless result, so they must show that they are this one's."""
        is_framed = self._single.surrounds(tokens)
        if not (is_framed or trusted):
            raise InvalidRequestError(_FOREIGN_IDS, field, "unsupported_parameter")
        if len(tokens) <= limit:
            return Passage(tokens, len(tokens))
        if not truncates:
            raise too_long(len(tokens), limit, field)
        # As when a text is cut, the closing tokens stay: a decoder's vector is that of its last token.
        closing = self._single.around[-1] if is_framed else []
        if limit <= len(closing):
            raise InvalidRequestError("leaves no room for any text", "truncate_prompt_tokens")
        return Passage(tokens[: limit - len(closing)] + closing, limit, is_truncated=True)

    def _plain(self, texts: Sequence[str], limit: int, field: str, prompt: str) -> Iterator[list[int]]:
        most = (limit + _MARGIN) * _CHARACTERS_PER_TOKEN
        ends = itertools.accumulate(min(len(text), most) for text in texts)
        for _, run in itertools.groupby(enumerate(ends), lambda each: each[1] // _BATCH_CHARACTERS):
            indexes = [index for index, _ in run]
            batch = self._ids([prompt + texts[index][:most] for index in indexes])
            for index, own in zip(indexes, batch, strict=True):
                text = texts[index]
                read = most
                if len(text) > read and len(own) < limit + _MARGIN:
                    read = max(most, _SPARSE_CHARACTERS)
                    [own] = self._ids([prompt + text[:read]])
                if len(text) > read and len(own) < limit + _MARGIN:
                    reason = f"has {len(text):,} characters, and its first {read:,} hold almost no tokens"
                    raise InvalidRequestError(reason, f"{field}[{index}]", "context_length_exceeded")
                yield own

    def _ids(self, texts: list[str]) -> list[list[int]]:
        if self._lower:
            texts = [text.lower() for text in texts]
        return [each.ids for each in self._inner.encode_batch(texts, add_special_tokens=False)]


def too_long(tokens: int, limit: int, field: str, paired: bool = False) -> InvalidRequestError:
    return InvalidRequestError(
        f"this model's maximum context length is {limit} tokens, but this {'and the query have' if paired else 'has'} "
        f"{tokens} or more. Shorten it. To have it cut instead, set truncate_prompt_tokens to -1, "
        "or start the server with --truncate-inputs",
        field,
        "context_length_exceeded",
    )


def _shares(lengths: list[int], room: int) -> list[int]:
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    if lengths[0] > lengths[1]:
        return [room - shorter, shorter]
    return [shorter, room - shorter]


def _check_plain(saved: Config) -> None:
    """Each of these makes sentence-transformers feed or read the model in another way."""
    if "message" in saved.section("modality_config"):
        raise saved.unsupported("modality_config", "puts each text in a chat template, which is not supported")
    for key in ("processing_kwargs", "query_length", "document_length", "query_expansion"):
        if saved.values.get(key):
            raise saved.unsupported(key, "is set, which is not supported")
    for key, known in (
        ("transformer_task", ("feature-extraction", "sequence-classification")),
        ("module_output_name", ("token_embeddings", "scores")),
    ):
        if saved.text(key, known[0]) not in known:
            raise saved.unsupported(key, f"is {saved.text(key)}; supported: {', '.join(known)}")


def _load(checkpoint: Checkpoint) -> TextEncoder:
    words = checkpoint.path / "vocab.txt"
    if words.is_file() and not (checkpoint.path / "tokenizer.json").exists():
        config = checkpoint.document("tokenizer_config.json", required=False)
        return TextEncoder(wordpiece_definition(words, config), words)
    return TextEncoder(*checkpoint.tokenizer())
