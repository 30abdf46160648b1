"""A few small steps that give a cost model its start."""

import time
from collections.abc import Callable, Iterator

from tokenmill.backends.step import Chunk, Sampling, Step
from tokenmill.sizing.cost import Work
from tokenmill.sizing.cost_fit import Sample
from tokenmill.sizing.limits import Limits, blocks_for

# Tokens, logit rows and context.
_PROBES = ((1, 1, 1), (4, 4, 4), (16, 16, 16), (32, 1, 32), (32, 1, 2048))


def probe_steps(limits: Limits) -> Iterator[tuple[Step, Work]]:
    """They write only to block 0, which must hold nothing yet."""
    for tokens, rows, end in _PROBES:
        end = min(end, limits.max_model_len)
        tokens = min(tokens, end, limits.max_step_tokens)
        rows, work = min(rows, tokens, limits.max_logit_rows), Work()
        work.add(end - tokens, end, rows)
        yield [Chunk(0, [0] * end, end, end - tokens, end, rows, [0] * blocks_for(end), Sampling())], work


def time_probes(run: Callable[[Step], object], limits: Limits) -> list[Sample]:
    samples = []
    for step, work in probe_steps(limits):
        started = time.monotonic()
        run(step)
        samples.append((work, time.monotonic() - started))
    return samples
