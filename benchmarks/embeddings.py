"""Embeds texts of mixed lengths with Tokenmill over HTTP, and with sentence-transformers and ONNX Runtime in process.

Each peer sorts the texts by length, and is credited with the best of three batch sizes.
"""

import argparse
import asyncio
import base64
import contextlib
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import aiohttp
import huggingface_hub
import numpy as np
import onnxruntime
import torch
from sentence_transformers import SentenceTransformer
from servers import CORES, TOKENMILL, serving

from tokenmill.lab.corpus import default_text

MODEL, EXPORTED = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
BATCH_SIZES = (1, 8, 32)


def mixed_texts(count: int, oracle: SentenceTransformer) -> list[str]:
    rng, words, texts = random.Random(0), default_text().split(), []
    while len(texts) < count:
        start = rng.randrange(len(words) - 200)
        text = " ".join(words[start : start + max(2, round(rng.lognormvariate(3.4, 0.9)))])
        texts += [text] * (len(oracle.tokenizer(text, verbose=False).input_ids) <= oracle.max_seq_length)
    return texts


def over_http(url: str, texts: list[str], size: int, users: int) -> np.ndarray:
    async def ask_all() -> list[list[dict[str, str]]]:
        async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=users)) as session:

            async def ask(part: list[str]) -> list[dict[str, str]]:
                async with session.post("/v1/embeddings", json={"input": part, "encoding_format": "base64"}) as reply:
                    return (await reply.json())["data"]

            return await asyncio.gather(*(ask(texts[at : at + size]) for at in range(0, len(texts), size)))

    rows = [base64.b64decode(each["embedding"]) for part in asyncio.run(ask_all()) for each in part]
    return np.frombuffer(b"".join(rows), np.float32).reshape(len(texts), -1)


def with_onnx(
    session: onnxruntime.InferenceSession, oracle: SentenceTransformer, texts: list[str], size: int
) -> np.ndarray:
    encoded, out = oracle.tokenizer(texts).input_ids, np.zeros((len(texts), 384), np.float32)
    order = np.argsort([len(tokens) for tokens in encoded])
    for at in range(0, len(texts), size):
        own = order[at : at + size]
        tokens = np.array([encoded[index] + [0] * (len(encoded[own[-1]]) - len(encoded[index])) for index in own])
        inputs = {"input_ids": tokens, "attention_mask": np.int64(tokens > 0), "token_type_ids": np.zeros_like(tokens)}
        out[own] = (session.run(None, inputs)[0] * (tokens > 0)[..., None]).sum(1)
    return out / np.linalg.norm(out, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(len(CORES))
    oracle = SentenceTransformer(MODEL, device="cpu")
    texts = mixed_texts(options.texts, oracle)
    lengths, expected = [len(each) for each in oracle.tokenizer(texts).input_ids], oracle.encode(texts)
    print(
        f"{len(texts)} texts of {min(lengths)} to {max(lengths)} tokens, {statistics.fmean(lengths):.0f} on average\n"
    )

    ways: dict[str, list[Callable[[], np.ndarray]]] = {
        "sentence-transformers, float32": [partial(oracle.encode, texts, batch_size=size) for size in BATCH_SIZES]
    }
    for precision, file in (("float32", "model.onnx"), ("int8", "model_quantized.onnx")):
        (settings := onnxruntime.SessionOptions()).intra_op_num_threads = len(CORES)
        session = onnxruntime.InferenceSession(huggingface_hub.hf_hub_download(EXPORTED, f"onnx/{file}"), settings)
        ways[f"ONNX Runtime, {precision}"] = [partial(with_onnx, session, oracle, texts, size) for size in BATCH_SIZES]
    with contextlib.ExitStack() as stack:
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for precision in ("none", "int8"):
            command = [*TOKENMILL, "serve", MODEL, "--quantization", precision]
            url, _ = stack.enter_context(serving(command, logs / precision))
            ways[f"Tokenmill, {precision}, 4 clients of 32 texts"] = [partial(over_http, url, texts, 32, 4)]
        ways["Tokenmill, int8, 32 clients of one text"] = [partial(over_http, url, texts, 1, 32)]

        rates = {(name, index): [] for name, own in ways.items() for index in range(len(own))}
        cosines = {}
        for _ in range(options.rounds):
            for name, index in rates:
                # The last one's threads may still be spinning.
                time.sleep(0.3)
                began = time.perf_counter()
                vectors = ways[name][index]()
                rates[name, index].append(len(texts) / (time.perf_counter() - began))
                cosines[name, index] = (vectors * expected).sum(1).min()

    best = {name: max(range(len(own)), key=lambda at: statistics.median(rates[name, at])) for name, own in ways.items()}
    base = statistics.median(rates[next(iter(best.items()))])
    print("| | Texts/s | Ratio | Least cosine |\n|---|---|---|---|")
    for name, index in best.items():
        rate, batch = (
            statistics.median(rates[name, index]),
            f", batches of {BATCH_SIZES[index]}" * (len(ways[name]) > 1),
        )
        print(f"| {name}{batch} | {rate:.0f} | {rate / base:.2f} | {cosines[name, index]:.5f} |")


if __name__ == "__main__":
    main()
