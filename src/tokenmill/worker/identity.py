"""Which engine a block of KV belongs to, for blocks that outlive it."""

from functools import partial
from pathlib import Path

import xxhash

from tokenmill import models
from tokenmill.backends import cache_map
from tokenmill.backends.cpu import rounding
from tokenmill.kv import layout as kv_layout
from tokenmill.kv.layout import CacheConfig
from tokenmill.worker.config import EngineConfig

# Small enough for the allocator to reuse.
_READ_BYTES = 64 << 10


def identity(config: EngineConfig) -> str:
    """A digest of the files that decide what a block holds. Names and times would not tell two fine-tunes apart."""
    checkpoint = config.model.open()
    cache = config.limits.cache
    # Engines that differ only in lookup drafts have different logs, but the same blocks and snapshots.
    layout: object = (cache.full, cache.windowed)
    # Stages' parts of a block, laid end to end, are one engine's block, unless heads or layers are dealt out.
    if config.parallel and (config.parallel.split.tp_size > 1 or cache != CacheConfig()):
        layout = (cache, config.parallel.split)
    weight_files = checkpoint.weight_files()
    drafter_facts = None
    # A drafter's KV is part of each block.
    if config.model.drafter:
        drafter = config.model.drafter.open()
        drafter_facts = drafter.config.values
        weight_files = list(dict.fromkeys([*weight_files, *drafter.weight_files()]))
    facts = checkpoint.config.values, layout, drafter_facts
    digest = xxhash.xxh3_128(repr(facts).encode(errors="replace"))
    digest.update(config.platform.identity())
    for path in [*_model_code(), *weight_files]:
        with path.open("rb", buffering=0) as file:
            for piece in iter(partial(file.read, _READ_BYTES), b""):
                digest.update(piece)
    return digest.hexdigest()


def _model_code() -> list[Path]:
    """What turns a config into weights, arithmetic and places in a block. A fix need not come with a new version."""
    placing = [Path(kv_layout.__file__), Path(cache_map.__file__)]
    return [*sorted(Path(models.__file__).parent.rglob("*.py")), *placing, Path(rounding.__file__)]
