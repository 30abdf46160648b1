"""Scores GGUF files in Tokenmill and in llama-perplexity, and checks their tokenizer against the original model's."""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import tokenizers

from tokenmill import LLM, SamplingParams
from tokenmill.checkpoint.source import Source
from tokenmill.lab.corpus import default_text

CONTEXT, PIECE = 512, 200_000
ODD_TEXTS = ["żółć 你好 🙂 ٣٤٥ ½", "  tabs\t\tand\r\n\r\n 1234567 x", "<|im_start|>user\nI'LL it's<|im_end|> "]


def llama_perplexity(binary: str, file: object, chunks: int, *more: object) -> str:
    """What it prints for the text that `tokenmill quality` scores."""
    with tempfile.NamedTemporaryFile("w") as copy:
        print(default_text(), file=copy, flush=True)
        flags = ["-m", file, "-f", copy.name, "-c", CONTEXT, "--chunks", chunks, "--no-escape", *more]
        done = subprocess.run([binary, *map(str, flags)], capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", metavar="GGUF")
    parser.add_argument("--llama-perplexity", required=True, metavar="PATH")
    parser.add_argument("--original", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="for its tokenizer")
    parser.add_argument("--chunks", type=int, default=8)
    options = parser.parse_args()
    # Not through transformers, which replaces this file's rule for digits with its own.
    original = tokenizers.Tokenizer.from_file(str(Source(options.original, None).folder / "tokenizer.json"))
    text = default_text()
    print("| File | Same tokens | Tokenmill | llama.cpp | Difference |\n|---|---|--:|--:|--:|")
    for file in options.files:
        llm = LLM(file, backend="cpu")
        pieces = [*(text[at : at + PIECE] for at in range(0, len(text), PIECE)), *ODD_TEXTS]
        same = all(llm.tokenize(each) == original.encode(each).ids for each in pieces)
        chunks = np.reshape(llm.tokenize(text[:PIECE])[: options.chunks * CONTEXT], (-1, CONTEXT)).tolist()
        results = llm.generate(chunks, SamplingParams(max_tokens=0, echo=True, logprobs=0), progress=False)
        scores = [each.logprob for result in results for each in result.choices[0].logprobs[CONTEXT // 2 + 1 :]]
        ours = np.exp(-np.mean(scores))
        theirs = float(
            re.findall(r"PPL = ([\d.]+)", llama_perplexity(options.llama_perplexity, file, options.chunks))[-1]
        )
        print(
            f"| {Path(file).name} | {'yes' if same else 'NO'} | {ours:.3f} | {theirs:.3f} | {ours / theirs - 1:+.2%} |"
        )


if __name__ == "__main__":
    main()
