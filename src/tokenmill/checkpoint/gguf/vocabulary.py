"""Rebuilds a tokenizer from a GGUF file's vocabulary, as the tokenizers library would have saved it."""

from functools import cached_property
from typing import Any

from tokenmill.checkpoint.gguf.config import format_of
from tokenmill.json_config import Config
from tokenmill.models.families.gguf import GgufFormat

_UNKNOWN = 2
_CONTROL = 3
_USER_DEFINED = 4
_KEY = "tokenizer.ggml."

# A file holds only the name of the rule that cuts text into words.
_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words(words: str, digits: int, trailing: str = "", letters: str = r"\p{L}") -> dict[str, Any]:
    pattern = rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n{trailing}]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _by_case(suffix: str) -> str:
    return f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"


def _bytes(cuts: bool) -> dict[str, Any]:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": cuts}


_LETTERS = rf"{_SUFFIX}|{_LEAD}\p{{L}}+"
_WITH_MARKS = r"\p{L}\p{M}"
_QWEN2 = ("qwen2", "deepseek-r1-qwen")
_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "lfm2")
_RULES = {
    **dict.fromkeys(("gpt-2", "olmo", "mpt"), (_bytes(True),)),
    **dict.fromkeys(("smollm", "refact", "starcoder"), ({"type": "Digits", "individual_digits": True}, _bytes(True))),
    **dict.fromkeys((*_LLAMA3, "dbrx", "smaug-bpe"), (_words(_LETTERS, 3), _bytes(False))),
    **dict.fromkeys(_QWEN2, (_words(_LETTERS, 1), _bytes(False))),
    "qwen35": (_words(f"{_SUFFIX}|{_LEAD}[{_WITH_MARKS}]+", 1, letters=_WITH_MARKS), _bytes(False)),
    "gpt-4o": (_words(_by_case(f"{_SUFFIX}?"), 3, "/"), _bytes(False)),
    "tekken": (_words(_by_case(""), 1, "/"), _bytes(False)),
}
# A word that is a token is taken whole, and a text starts with the first token unless the file says otherwise.
_WHOLE_WORDS = (*_LLAMA3, "tekken")
# A file names one end token or two, while a model may use any of these.
_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|endoftext|>", "<|end_of_text|>", "<end_of_turn>", "<|end|>")
_HARMONY_ENDS = ("<|return|>", "<|call|>", "<|endoftext|>")
# Gemma 4 ends its reply where a tool's result would start.
_GEMMA4_ENDS = ("<eos>", "<turn|>", "<|tool_response>")
# These are special tokens, which the converter marks as plain only so that llama.cpp prints them.
_GEMMA4_MARKERS = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>')
_MODELS = ("gpt2", "llama", "gemma4")
_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


class Vocabulary:
    def __init__(self, file: Config) -> None:
        self._file = file
        self._model = file.text(f"{_KEY}model")
        if self._model not in _MODELS:
            raise file.unsupported(f"{_KEY}model", f"is {self._model!r}; supported: {', '.join(_MODELS)}")
        if self._model == "gpt2":
            self._rule = file.text(f"{_KEY}pre", "absent")
        else:
            self._rule = ""
        if self._model == "gpt2" and self._rule not in _RULES:
            raise file.unsupported(f"{_KEY}pre", f"is {self._rule!r}; supported: {', '.join(_RULES)}")
        self._tokens: list[str] = self._list("tokens", str)

    def end_tokens(self) -> list[int]:
        control = {self._tokens[token]: token for token, kind in self._added.items() if kind == _CONTROL}
        names: tuple[str, ...]
        if self._model == "gemma4":
            names = _GEMMA4_ENDS
        elif "<|call|>" in control:
            # In Harmony, <|end|> only closes one of a reply's messages.
            names = _HARMONY_ENDS
        else:
            names = _ENDS
        named = (self._id(name) for name in ("eos", "eot", "eom"))
        return sorted({*(control[name] for name in names if name in control), *(t for t in named if t is not None)})

    def config(self) -> dict[str, Any]:
        ids = {f"{name}_token": self._id(own) for name, own in _NAMED.items()}
        keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
        templates = [
            {"name": name, "template": self._file.text(key)} for name, key in keys.items() if key in self._file
        ]
        return {name: self._tokens[token] for name, token in ids.items() if token is not None} | {
            "chat_template": templates
        }

    def tokenizer(self) -> dict[str, Any]:
        tokens = self._tokens
        ids = {spelling: token for token, spelling in enumerate(tokens)}
        # Of two tokens with one spelling the last counts, and the other must still take up its id.
        if len(ids) < len(tokens):
            ids |= {f"<repeated {token}>": token for token, spelling in enumerate(tokens) if ids[spelling] != token}
        strips = self._model == "llama" and self._gguf.strips_after_special_tokens
        added = []
        for token, kind in self._added.items():
            text = tokens[token]
            if text and ids[text] == token:
                added.append(
                    {
                        "id": token,
                        "content": text,
                        "special": kind != _USER_DEFINED,
                        "single_word": False,
                        "lstrip": False,
                        "normalized": False,
                        "rstrip": strips and text not in ("<unk>", "<s>", "<|endoftext|>"),
                    }
                )
        if self._model == "gpt2":
            parts = self._byte_level(ids)
        elif self._model == "gemma4":
            parts = self._sentencepiece(ids, self._listed_merges(), prefixed=False)
        else:
            prefixed = self._file.flag(f"{_KEY}add_space_prefix", True)
            parts = self._sentencepiece(ids, self._merges_by_score(ids), prefixed)
        return {"version": "1.0", "added_tokens": added, "post_processor": self._first_token(), **parts}

    @property
    def _gguf(self) -> GgufFormat:
        return format_of(self._file)[1]

    @cached_property
    def _added(self) -> dict[int, int]:
        kinds = self._list("token_type", int, len(self._tokens))
        # Some well-known files give their end tokens the wrong type.
        control = {*_ENDS, *_HARMONY_ENDS}
        if self._model == "gemma4":
            control = {*_GEMMA4_ENDS, *_GEMMA4_MARKERS}
        kinds = [_CONTROL if text in control else kind for text, kind in zip(self._tokens, kinds, strict=True)]
        return {token: kind for token, kind in enumerate(kinds) if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)}

    def _byte_level(self, ids: dict[str, int]) -> dict[str, Any]:
        merges = []
        if self._file.items(f"{_KEY}merges"):
            merges = self._list("merges", str)
        whole_words = self._rule in (*_WHOLE_WORDS, "gpt-4o") or self._gguf.ignores_merges
        composes = self._file.flag(f"{_KEY}normalizer.nfc", self._rule in _QWEN2)
        return {
            "normalizer": {"type": "NFC"} if composes else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": _RULES[self._rule]},
            "decoder": _bytes(True),
            "model": {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": whole_words},
        }

    def _listed_merges(self) -> list[tuple[str, str]]:
        pairs = (merge.partition(" ") for merge in self._list("merges", str))
        return [(left, right) for left, _, right in pairs]

    def _merges_by_score(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins the neighbours whose union scores best, which is BPE with every split as a merge."""
        tokens = self._tokens
        scores = self._list("scores", float, len(self._tokens))
        best_first = sorted(set(range(len(tokens))) - self._added.keys(), key=lambda token: (-scores[token], token))
        return [
            (text[:cut], text[cut:])
            for text in map(tokens.__getitem__, best_first)
            for cut in range(1, len(text))
            if text[:cut] in ids and text[cut:] in ids
        ]

    def _sentencepiece(self, ids: dict[str, int], merges: list[tuple[str, str]], prefixed: bool) -> dict[str, Any]:
        unknown = self._id("unknown")
        normalizers = [_replace(" ", "▁")]
        decoders = [_replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        if prefixed:
            normalizers.insert(0, {"type": "Prepend", "prepend": "▁"})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": True}
            | {"unk_token": None if unknown is None else self._tokens[unknown]},
        }

    def _first_token(self) -> dict[str, Any] | None:
        usual = self._model == "llama" or self._rule in _WHOLE_WORDS
        token = self._id("bos")
        # Gemma 4 needs it, and its first files wrongly say that it does not.
        is_added = self._model == "gemma4" or self._file.flag(f"{_KEY}add_bos_token", usual)
        if token is None or not is_added:
            return None
        first = {"SpecialToken": {"id": "bos", "type_id": 0}}
        a = {"Sequence": {"id": "A", "type_id": 0}}
        b = {"Sequence": {"id": "B", "type_id": 0}}
        known = {"bos": {"id": "bos", "ids": [token], "tokens": [self._tokens[token]]}}
        return {"type": "TemplateProcessing", "single": [first, a], "pair": [first, a, b], "special_tokens": known}

    def _id(self, name: str) -> int | None:
        key = f"{_KEY}{name}_token_id"
        if key not in self._file:
            return None
        token = self._file.count(key, least=0)
        if token >= len(self._tokens):
            raise self._file.fault(key, f"is {token}, beyond the {len(self._tokens):,} tokens")
        return token

    def _list(self, name: str, kind: type, length: int | None = None) -> list[Any]:
        key = _KEY + name
        items = self._file.items(key)
        if not items or type(items[0]) is not kind or length not in (None, len(items)):
            raise self._file.fault(key, "is missing, or does not match the vocabulary")
        return items


def _replace(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}
