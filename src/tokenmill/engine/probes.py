"""A few small steps that give a cost model its start."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator

import msgspec
import xxhash

from tokenmill.backends.step import Chunk, Sampling, Step
from tokenmill.sizing.cost import Work
from tokenmill.sizing.cost_fit import Sample
from tokenmill.sizing.host import cache_folder, describe_machine
from tokenmill.sizing.limits import Limits, blocks_for

# Tokens, logit rows and context.
_PROBES = ((1, 1, 1), (4, 4, 4), (16, 16, 16), (32, 1, 32), (32, 1, 2048))
_DRIFT = 1.5


def probe_steps(limits: Limits) -> Iterator[tuple[Step, Work]]:
    """They write only to block 0, which must hold nothing yet."""
    for tokens, rows, end in _PROBES:
        end = min(end, limits.max_model_len)
        tokens = min(tokens, end, limits.max_step_tokens)
        rows, work = min(rows, tokens, limits.max_logit_rows), Work()
        work.add(end - tokens, end, rows)
        blocks = [0] * blocks_for(end) * limits.paging.tables
        yield [Chunk(0, [0] * end, end, end - tokens, end, rows, blocks, Sampling())], work


class _Kept(msgspec.Struct):
    version: int
    seconds: list[float]


def time_probes(run: Callable[[Step], object], limits: Limits, setting: object = None) -> list[Sample]:
    """With a `setting` that says what is run, the times are kept. Later starts use them if the first still holds."""
    steps, works = zip(*probe_steps(limits), strict=True)

    def timed(step: Step) -> float:
        started = time.monotonic()
        run(step)
        return time.monotonic() - started

    key = xxhash.xxh3_64_hexdigest(repr((setting, works, describe_machine())).encode(errors="replace"))
    path = cache_folder() / "timings" / f"probes-{key}.json"
    with contextlib.suppress(OSError, ValueError):
        kept = msgspec.json.decode(path.read_bytes(), type=_Kept)
        # Tried twice, since the server's own start may slow one try.
        holds = (1 / _DRIFT < kept.seconds[0] / timed(steps[0]) < _DRIFT for _ in range(2))
        if kept.version == 1 and min(kept.seconds) > 0 and any(holds):
            return list(zip(works, kept.seconds, strict=True))
    seconds = list(map(timed, steps))
    if setting is not None:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            (unfinished := path.with_suffix(f".{os.getpid()}")).write_bytes(msgspec.json.encode(_Kept(1, seconds)))
            unfinished.replace(path)
    return list(zip(works, seconds, strict=True))
