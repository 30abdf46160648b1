"""Checks the GPU backend's kernels, then measures it on random weights in Llama 3.1 8B's shape. Needs no download.

Each engine runs in a process of its own, on one checkpoint that is written to a temporary folder (16 GB).
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import tokenizers
import torch
from gpu_engines import ENGINES, OUTPUTS, PREFILL, PROMPT, PROMPTS, USERS
from safetensors.torch import save_file

ROOT = Path(__file__).resolve().parent.parent
LAYERS, HIDDEN, INNER, HEADS, KV_HEADS, VOCABULARY = 32, 4096, 14336, 32, 8, 128_256
KV_WIDTH = HIDDEN // HEADS * KV_HEADS
MATRICES = {
    **{f"self_attn.{x}_proj": (HIDDEN if x in "qo" else KV_WIDTH, HIDDEN) for x in "qkvo"},
    **{f"mlp.{x}_proj": (INNER, HIDDEN) for x in ("gate", "up")},
    "mlp.down_proj": (HIDDEN, INNER),
}
LAYER_WEIGHTS = LAYERS * sum(rows * columns for rows, columns in MATRICES.values())


def check_kernels() -> bool:
    """The suite's own tests of the torch backend, on the GPU."""
    workers = ["-n", str(min(12, os.cpu_count() or 1))] if importlib.util.find_spec("xdist") else []
    files = [ROOT / "tests" / "gpu" / f"test_{name}.py" for name in ("kernels", "models")]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--noconftest", "-pno:benchmark", *workers, *files]
    return not subprocess.run(
        command, cwd=ROOT, env=os.environ | {"TEST_DEVICE": "cuda", "OMP_NUM_THREADS": "1"}
    ).returncode


def seconds_each(work, repeats: int) -> float:
    """The median of five runs, each long enough for the GPU to settle at the clock that it can sustain."""
    times = []
    for _ in range(6):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(repeats):
            work()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - started) / repeats)
    return median(times[1:])


def ceilings() -> tuple[float, float]:
    """Bytes a second, by the faster of reading and copying, and bfloat16 operations a second."""
    big = torch.randn(1 << 30, device="cuda")
    copy, square = torch.empty_like(big), torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    memory = max(big.nbytes / seconds_each(big.sum, 20), 2 * big.nbytes / seconds_each(lambda: copy.copy_(big), 20))
    return memory, 2 * 8192**3 / seconds_each(lambda: square @ square, 150)


def write_model(folder: Path) -> None:
    def random(*shape: int) -> torch.Tensor:
        return (torch.randn(shape, device="cuda", dtype=torch.bfloat16) * 0.02).cpu()

    files, ones = {}, torch.ones(HIDDEN, dtype=torch.bfloat16)
    for layer in range(LAYERS + 1):
        if layer < LAYERS:
            own = {name: random(*shape) for name, shape in MATRICES.items()}
            own |= {f"{name}_layernorm": ones.clone() for name in ("input", "post_attention")}
            tensors = {f"model.layers.{layer}.{name}.weight": tensor for name, tensor in own.items()}
        else:
            tensors = {f"{name}.weight": random(VOCABULARY, HIDDEN) for name in ("model.embed_tokens", "lm_head")}
            tensors["model.norm.weight"] = ones
        save_file(tensors, folder / (file := f"part-{layer}.safetensors"), {"format": "pt"})
        files |= dict.fromkeys(tensors, file)
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": LAYERS,
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 8192,
        "rope_theta": 500_000.0,
        "torch_dtype": "bfloat16",
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({f"w{token}": token for token in range(VOCABULARY)}, []))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def measure(engine: str, folder: Path) -> dict[str, float]:
    script, result = Path(__file__).with_name("gpu_engines.py"), folder / "result"
    quiet = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
    if subprocess.run([sys.executable, script, engine, folder, result], env=os.environ | quiet).returncode:
        sys.exit(f"{engine} failed.")
    return json.loads(result.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--engines", nargs="+", choices=ENGINES, help="default: tokenmill, and each peer that is installed"
    )
    parser.add_argument("--skip-checks", action="store_true")
    options, started = parser.parse_args(), time.monotonic()
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU, and a CUDA build of PyTorch.")
    if not options.skip_checks and not check_kernels():
        sys.exit("The kernels do not match the reference, so nothing was timed.")
    memory, arithmetic = ceilings()
    print(f"{torch.cuda.get_device_name()}: {memory / 1e9:,.0f} GB/s, {arithmetic / 1e12:,.0f} TFLOP/s in bfloat16\n")

    decode_bytes = 2 * (LAYER_WEIGHTS + VOCABULARY * HIDDEN) + (PROMPT + OUTPUTS // 2) * LAYERS * 4 * KV_WIDTH
    prefill_operations = 2 * LAYER_WEIGHTS + LAYERS * 4 * HIDDEN * PREFILL / 2
    print(f"| Engine | Decode | Of bandwidth | Prefill | Of matmul | {' | '.join(f'{n} users' for n in USERS)} |")
    print("|---" + "|--:" * (4 + len(USERS)) + "|")
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        torch.cuda.empty_cache()
        for engine in options.engines or [
            x for x in ("tokenmill", "transformers", "vllm") if importlib.util.find_spec(x)
        ]:
            rates = measure(engine, Path(folder))
            shares = rates["decode"] * decode_bytes / memory, rates["prefill"] * prefill_operations / arithmetic
            # The shares are of 16-bit weights and arithmetic.
            decode, prefill = ("" if "-" in engine else f"{share:.0%}" for share in shares)
            crowds = " | ".join(f"{rates[str(users)]:,.0f}" for users in USERS)
            print(
                f"| {engine} | {rates['decode']:.1f} | {decode} | {rates['prefill']:,.0f} | {prefill} | {crowds} |",
                flush=True,
            )
    print(
        f"\nTokens a second. Prefill is {PROMPTS} x {PREFILL:,} tokens, and a user sends {PROMPT} and gets {OUTPUTS}."
    )
    print(f"This took {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
