"""Prints what our tokenizers make of some texts, under whichever tokenizers library this process finds."""

import json
import random
import sys

import tokenizers

from tokenmill.checkpoint.source import Source
from tokenmill.text.decoding import decode
from tokenmill.text.passages import Passages
from tokenmill.text.tokenizer import Tokenizer

WORDS = ["a", " if", " x", "Hello", "WORLD's", "don't", " ", "  ", "\n", "\r\n", "\t", "12345", "3.14", ":", "."]
WORDS += ["é", "e\u0301", "ß", "İ", "鬱蒼", "🧑\u200d🚀", "\u00a0", "\u2028", "\x00", "\u2581", "x" * 120, "<", ">"]
WORDS += ["<s>", "</s>", "<|turn|>", "[SEP]", "<mask>", "<|im_start|>", "<think>", "<tool_call>"]


def texts(count):
    rng = random.Random(0)
    return ["".join(rng.choices(WORDS, k=rng.randint(1, 12))) for _ in range(count)]


def of_decoder(checkpoint, samples):
    tokenizer = Tokenizer(checkpoint)
    tokenizer.protect(tokenizer.added_tokens_in("<think>"))
    plain = tokenizer.encode_each(samples, add_special_tokens=True)
    armed = tokenizer.encode_each([tokenizer.arm(text) for text in samples])
    decoded = [decode(tokenizer, tokens) for tokens in armed]
    return [[tokenizer.size, tokenizer.eos_id, sorted(tokenizer.special_ids)], *plain, *armed, *decoded]


def of_embedder(checkpoint, samples):
    passages = Passages(checkpoint)
    queries = list(passages.read(["a b"], "query", 30, ""))
    pairs = passages.frame_pairs(queries, passages.read(samples, "input", 30, ""), "input", 30, True)
    return [*passages.encode(samples, "input", 999, False), *pairs]


if __name__ == "__main__":
    count, *models = sys.argv[1:]
    results = {}
    for model in models:
        kind, _, name = model.partition("=")
        read = of_decoder if kind == "decoder" else of_embedder
        results[model] = read(Source(name, None).checkpoint, texts(int(count)))
    print(json.dumps({"version": tokenizers.__version__, "results": results}))
