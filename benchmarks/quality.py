"""Measures what int8 and int4 cost Tokenmill, and Q8_0 and Q4_0 cost llama.cpp, each against its own 16-bit model."""

import argparse
import json
import re
import tempfile
from pathlib import Path

from perplexity import CONTEXT, llama_perplexity
from servers import tokenmill

LABELS = (r"Mean\s+KLD", r"99\.0%\s+KLD", r"99\.9%\s+KLD", "Same top p", r"Mean PPL\(Q\)")


def show(name: str, mean: float, p99: float, p999: float, same: float, perplexity: float, size: int) -> None:
    cells = f"{mean:.4f} | {p99:.3f} | {p999:.3f} | {same:.1f}% | {perplexity:.2f} | {size / 2**20:,.0f}"
    print(f"| {name} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--llama-perplexity", required=True, metavar="PATH")
    for name in ("f16", "q8", "q4"):
        parser.add_argument(f"--{name}", required=True, type=Path, metavar="GGUF")
    parser.add_argument("--chunks", type=int, default=8)
    options = parser.parse_args()
    print("| Weights | Mean KL | 99th percentile | 99.9th | Same top token | Perplexity | MiB |\n|---|" + "--:|" * 6)
    with tempfile.TemporaryDirectory() as folder:
        base = "--kl-divergence-base", Path(folder) / "logits"
        llama_perplexity(options.llama_perplexity, options.f16, options.chunks, *base)
        for precision, kind, file in (("int8", "Q8_0", options.q8), ("int4", "Q4_0", options.q4)):
            flags = "--quantization", precision, "--context", CONTEXT, "--chunks", options.chunks
            ours = json.loads(tokenmill("quality", options.model, *flags, "--json", "-"))
            divergences = ours["kl_mean"], ours["kl_p99"], ours["kl_p999"]
            show(precision, *divergences, 100 * ours["same_top_token"], ours["perplexity"], ours["weight_bytes"])
            printed = llama_perplexity(options.llama_perplexity, file, options.chunks, *base, "--kl-divergence")
            theirs = [float(re.findall(rf"{label}\s*:\s*([\d.]+)", printed)[-1]) for label in LABELS]
            show(kind, *theirs, file.stat().st_size)
    print(f"\nUnquantized perplexity: {ours['unquantized_perplexity']:.2f}")


if __name__ == "__main__":
    main()
