"""Times `tokenmill serve` to readiness before and after its packed weights are cached, and notes the peak."""

import argparse
import asyncio
import os
import statistics
import tempfile
import time
from pathlib import Path

from servers import TOKENMILL, peak_bytes, running

from tokenmill.checkpoint.source import Source
from tokenmill.files import cache_folder


async def start(model: str, log: Path) -> tuple[float, int]:
    started = time.monotonic()
    async with running([*TOKENMILL, "serve", model], log) as (_, process):
        return time.monotonic() - started, peak_bytes(process)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    (home := cache_folder().parent).mkdir(exist_ok=True)
    os.environ.setdefault("HF_HOME", str(home / "huggingface"))
    print(
        "| Model | Packed (MiB) | Peak above that (MiB) | First start (s) | Later starts (s) |\n|---|--:|--:|--:|--:|"
    )
    for model in options.models:
        with tempfile.TemporaryDirectory(dir=home) as folder:
            os.environ["XDG_CACHE_HOME"], log = folder, Path(folder, "log")
            # Else the first start would include the download.
            Source(model, None).fetch_weights()
            os.sync()
            first, peak = asyncio.run(start(model, log))
            [packed] = (path.stat().st_size for path in Path(folder).rglob("*.packed"))
            # Else writing the new file back would compete with the later starts.
            os.sync()
            later = statistics.median(asyncio.run(start(model, log))[0] for _ in range(options.rounds))
        print(f"| {Path(model).name} | {packed >> 20:,} | {(peak - packed) >> 20:,} | {first:.1f} | {later:.2f} |")


if __name__ == "__main__":
    main()
