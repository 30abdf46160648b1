"""int8 keys and values, the disk tier, and a very long conversation."""

import asyncio
import json
import os
import re
import tempfile
from pathlib import Path
from statistics import median

from servers import peak_bytes
from trial import Table, Trial, send

from tokenmill.checkpoint.source import Source
from tokenmill.lab.quality import measure_quality
from tokenmill.settings import QualitySettings

BUDGET = 2304 << 20


async def int8_kv(trial: Trial) -> Table:
    table = [["Cache", "Tokens in 1 GiB", "Mean KL, 16-bit weights", "Mean KL, int8 weights"]]
    for dtype in ("float16", "int8"):
        flags = ("--kv-cache-dtype", dtype, "--kv-cache-memory-bytes", "1GiB")
        async with trial.serve(*flags) as (session, _), session.get("/metrics") as response:
            [blocks] = re.findall(r'num_gpu_blocks="(\d+)"', await response.text())
        settings = (QualitySettings(model=trial.model, quantization=q, kv_cache_dtype=dtype) for q in ("none", "int8"))
        divergences = [f"{measure_quality(each).kl_mean:.5f}" for each in settings]
        table.append([dtype, f"{16 * int(blocks):,}", *divergences])
    return table


def _empty_page_cache(folder: Path) -> None:
    os.sync()
    for path in folder.glob("*/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def disk(trial: Trial) -> Table:
    names = ("Computed", "From disk, in the page cache", "From disk, page cache emptied")
    times: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(3):
        body, texts = trial.filler(4000, 8) | {"seed": 1}, set()
        with tempfile.TemporaryDirectory(dir=trial.out) as folder:
            for name in names:
                if name == names[-1]:
                    _empty_page_cache(Path(folder))
                async with trial.serve("--kv-disk-path", folder) as (session, process):
                    reply = await send(session, body)
                    process.terminate()
                    await asyncio.to_thread(process.wait)
                times[name].append(reply.first_token)
                texts.add(reply.text)
        if len(texts) != 1:
            raise SystemExit("Blocks from disk changed the output.")
    shares = {name: median(t / c for t, c in zip(runs, times[names[0]], strict=True)) for name, runs in times.items()}
    rows = [[name, f"{median(runs):.2f} s", f"{shares[name]:.1%}"] for name, runs in times.items()]
    return [["4,000 tokens, after a restart", "TTFT", "Of computing"], *rows]


async def long_conversation(trial: Trial) -> Table:
    """The model's context is stretched in its config, which ruins its answers but not their cost."""
    source = Source(trial.model, None)
    source.fetch_weights()
    table = [["Turn", "Prompt tokens", "Computed", "TTFT", f"Peak memory, of {BUDGET >> 20:,} MiB"]]
    with tempfile.TemporaryDirectory(dir=trial.out) as name:
        folder = Path(name).absolute()
        for path in source.folder.iterdir():
            if path.name != "config.json":
                (folder / path.name).symlink_to(path)
        config = json.loads((source.folder / "config.json").read_text()) | {"max_position_embeddings": 32_768}
        (folder / "config.json").write_text(json.dumps(config))
        async with trial.serve("--max-memory-bytes", BUDGET, "--max-model-len", "32K", model=folder) as (
            session,
            process,
        ):
            messages = []
            for turn, tokens in enumerate((32_000, 100), 1):
                messages.append({"role": "user", "content": trial.filler(tokens, 0)["prompt"]})
                reply = await send(session, {"messages": messages, "max_tokens": 16, "temperature": 0})
                messages.append({"role": "assistant", "content": reply.text})
                prompt, computed = (
                    reply.totals["prompt_tokens"],
                    reply.totals["prompt_tokens"] - reply.totals["cached_tokens"],
                )
                figures = (
                    f"{prompt:,}",
                    f"{computed:,}",
                    f"{reply.first_token:.1f} s",
                    f"{peak_bytes(process) >> 20:,} MiB",
                )
                table.append([str(turn), *figures])
    return table
