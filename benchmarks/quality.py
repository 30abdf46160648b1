"""Compares Tokenmill's quantization with GGUF files of the same model, by KL divergence on prose, code and chat.

One engine runs them all against the same unquantized predictions, so that only the weights differ.
"""

import argparse
import json
import tempfile
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash

from tokenmill.arrays import Array
from tokenmill.checkpoint import read_model_spec
from tokenmill.checkpoint.source import Source
from tokenmill.frontend.calibration import with_calibration
from tokenmill.lab.corpus import default_text
from tokenmill.lab.quality import Scorer
from tokenmill.settings import QualitySettings
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.worker.model_config import ModelConfig

CHUNK_TOKENS = 256
NUM_CHUNKS = 4
FIRST_SCORED = 32
Texts = dict[str, list[list[int]]]


def held_out_texts(tokenizer: Tokenizer) -> Texts:
    def spread(text: str) -> list[str]:
        size = len(text) // NUM_CHUNKS
        return [text[text.index("\n", index * size) + 1 :][:size] for index in range(NUM_CHUNKS)]

    def as_chatml(turns: list[str]) -> str:
        roles = ["user", "assistant"] * len(turns)
        pairs = zip(roles, turns, strict=False)
        return tokenizer.arm("".join(f"<|im_start|>{role}\n{turn}<|im_end|>\n" for role, turn in pairs))

    texts = {
        "prose": spread(default_text()),
        "code": spread(Path(argparse.__file__).read_text() + Path(textwrap.__file__).read_text()),
        "chat": list(map(as_chatml, json.loads(Path(__file__).with_name("quality_chats.json").read_text()))),
    }
    return {
        kind: [tokenizer.encode(piece, add_special_tokens=True)[:CHUNK_TOKENS] for piece in pieces]
        for kind, pieces in texts.items()
    }


def predictions(scorer: Scorer, chunks: list[list[int]]) -> Iterator[Array]:
    for tokens in chunks:
        for log_probabilities, _ in scorer.log_probabilities(tokens, FIRST_SCORED):
            yield log_probabilities


def references(source: Source, settings: QualitySettings, texts: Texts, folder: Path) -> dict[str, Array]:
    """The unquantized model's log probabilities, which are computed only if `folder` lacks them."""
    key = xxhash.xxh64_hexdigest(repr((source.name, source.commit, texts)).encode())
    paths = {kind: folder / f"{key}-{kind}.npy" for kind in texts}
    if not all(path.exists() for path in paths.values()):
        scorer = Scorer(ModelConfig.of(source, "exact"), settings)
        for kind, path in paths.items():
            np.save(path, np.concatenate([rows.astype(np.float32) for rows in predictions(scorer, texts[kind])]))
    return {kind: np.load(path, mmap_mode="r") for kind, path in paths.items()}


def divergences(scorer: Scorer, chunks: list[list[int]], reference: Array) -> Array:
    found: list[float] = []
    for rough in predictions(scorer, chunks):
        exact = reference[len(found) : len(found) + len(rough)]
        found.extend((np.exp(exact) * (exact - rough)).sum(axis=1))
    return np.array(found)


def show_row(name: str, model: ModelConfig, settings: QualitySettings, texts: Texts, exact: dict[str, Array]) -> None:
    started_at = time.process_time()
    scorer = Scorer(model, settings)
    load_seconds = time.process_time() - started_at

    cells = [name]
    for kind, chunks in texts.items():
        kl = divergences(scorer, chunks, exact[kind])
        cells.append(f"{kl.mean():.4f} ± {kl.std() / np.sqrt(len(kl)):.4f}")
    # A GGUF file's own size is the stricter one to be compared with.
    num_bytes = Path(model.path).stat().st_size if Path(model.path).is_file() else scorer.weight_bytes
    cells += [f"{num_bytes / 2**20:,.0f}", f"{load_seconds:.1f}"]

    if model.calibration:
        started_at = time.process_time()
        for tokens in model.calibration:
            list(scorer.log_probabilities(list(tokens), first=len(tokens)))
        cells.append(f"{time.process_time() - started_at:.1f}")
    else:
        cells.append("")
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--gguf", nargs="*", default=[], type=Path, help="Files to compare with.")
    parser.add_argument("--ours", nargs="*", default=["int4", "int4-uncalibrated"], metavar="PRECISION[-uncalibrated]")
    parser.add_argument("--references", type=Path, metavar="FOLDER", help="Keeps the unquantized predictions.")
    parser.add_argument("--threads", type=int, default=1, help="CPU time includes the waiting of any more threads.")
    options = parser.parse_args()

    source = Source(options.model, None)
    source.fetch_weights()
    tokenizer = Tokenizer(source.checkpoint)
    texts = held_out_texts(tokenizer)
    settings = QualitySettings(model=options.model, threads=options.threads, context=512)
    print("| Weights | Prose KL | Code KL | Chat KL | MiB | Load (CPU s) | Prefill of the calibration text (CPU s) |")
    print("|---|" + "--:|" * 6)
    with tempfile.TemporaryDirectory() as scratch:
        exact = references(source, settings, texts, options.references or Path(scratch))
        for name in options.ours:
            model = ModelConfig.of(source, name.removesuffix("-uncalibrated"))
            if not name.endswith("-uncalibrated"):
                model = with_calibration(model, read_model_spec(source.checkpoint), tokenizer)
            show_row(name, model, settings, texts, exact)
        for path in options.gguf:
            show_row(path.name, ModelConfig.of(Source(str(path), None), "none"), settings, texts, exact)


if __name__ == "__main__":
    main()
