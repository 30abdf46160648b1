"""Mean latency and throughput in closed form, for users who each send a request as soon as their last has ended."""

import bisect
import math
from typing import NamedTuple

from tokenmill.lab.plan.layout import EngineModel, Layout
from tokenmill.lab.plan.roofline import FITTED
from tokenmill.sizing.cost import Work


class Lengths(NamedTuple):
    prompt: int
    output: int
    cached: int = 0
    """The part of the prompt that need not be computed."""
    shared: int = 0
    """The part of it that all conversations hold one copy of."""


class Steady(NamedTuple):
    """In seconds. The rate is one replica's."""

    queue: float
    prefill: float
    tpot: float
    requests_per_s: float

    @property
    def ttft(self) -> float:
        return self.queue + self.prefill


def _step_seconds(engine: EngineModel, lengths: Lengths, num_decodes: int, prefill_tokens: int = 0) -> float:
    context = num_decodes * (lengths.prompt + lengths.output // 2)
    position = (lengths.cached + lengths.prompt) // 2
    prompts = -(-prefill_tokens // (lengths.prompt - lengths.cached))
    reads = context + prompts * position + prefill_tokens // 2
    pairs = context + prefill_tokens * position
    seconds_of = engine.step_seconds if prefill_tokens else engine.decode_seconds
    return seconds_of(
        Work(tokens=num_decodes + prefill_tokens, logit_rows=num_decodes + prompts, kv_reads=reads, pairs=pairs)
    )


def _chunks(engine: EngineModel, lengths: Lengths, num_decodes: int) -> tuple[int, int]:
    """How many steps a prompt takes, and its tokens in each."""
    uncached = lengths.prompt - lengths.cached
    count = math.ceil(uncached / max(1, engine.max_step_tokens - num_decodes))
    return count, -(-uncached // count)


def max_running(engine: EngineModel, lengths: Lengths) -> int:
    """Sequences that run at once in one microbatch. On average, each has half of its reply."""
    held = engine.conversations(max(1, lengths.prompt - lengths.shared) + lengths.output // 2)
    return max(1, min(engine.max_seqs, held) // engine.num_microbatches)


def steady(
    engine: EngineModel, layout: Layout, lengths: Lengths, users: int, bunching: float = FITTED.bunching
) -> Steady:
    """`users` are those of one replica."""
    if layout.split:
        return _disaggregated(engine, layout.split, lengths, users, bunching)
    present = math.ceil(users / engine.num_microbatches)
    running = min(present, max_running(engine, lengths))
    output = lengths.output
    chunks, chunk = _chunks(engine, lengths, running - 1)
    decode = _step_seconds(engine, lengths, running)
    prefill = chunks * _step_seconds(engine, lengths, running - 1, chunk)

    # While one request decodes, each of the other users has a prefill, in steps that it shares.
    shared = min((running - 1) * chunks, output)
    if shared:
        prefill_tokens_per_step = min(
            (running - 1) * chunks * chunk // shared, max(chunk, engine.max_step_tokens - running)
        )
    else:
        prefill_tokens_per_step = 0
    tpot = (
        shared * _step_seconds(engine, lengths, running, prefill_tokens_per_step) + (output - shared) * decode
    ) / output
    service = prefill + (output - 1) * tpot
    whole = service + engine.request_seconds
    # Prefill alone may saturate the engine.
    rate = min(present / whole, running / service, 1 / _batched_prefill_seconds(engine, lengths))
    queue = max(0, present / rate - whole)
    if running > 1:
        # It waits for the step in progress, and for the prefills of users who arrived with it.
        queue += decode / 2 + bunching * (running - 1) * prefill
    return Steady(
        queue=queue, prefill=prefill + engine.request_seconds, tpot=tpot, requests_per_s=rate * users / present
    )


def _batched_prefill_seconds(engine: EngineModel, lengths: Lengths) -> float:
    """One prompt's part of steps that are full of prompts."""
    tokens = engine.max_step_tokens
    return _step_seconds(engine, lengths, 0, tokens) * (lengths.prompt - lengths.cached) / tokens


def _disaggregated(
    engine: EngineModel, split: tuple[int, int], lengths: Lengths, users: int, bunching: float
) -> Steady:
    num_prefill_engines, num_decode_engines = (count * engine.num_microbatches for count in split)
    chunks, chunk = _chunks(engine, lengths, 0)
    alone = chunks * _step_seconds(engine, lengths, 0, chunk)
    prefill = alone + engine.request_seconds + engine.handover_seconds(lengths.prompt)

    def rate_with(num_decodes: int) -> float:
        step = _step_seconds(engine, lengths, num_decodes)
        return min(
            num_decodes * num_decode_engines / (lengths.output * step), users / (prefill + (lengths.output - 1) * step)
        )

    # Requests queue at saturated prefill engines, so the decode engines have smaller batches.
    most = num_prefill_engines / _batched_prefill_seconds(engine, lengths)
    num_decodes = min(math.ceil(users / num_decode_engines), max_running(engine, lengths))
    if rate_with(num_decodes) > most:
        num_decodes = 1 + bisect.bisect_left(range(1, num_decodes), True, key=lambda count: rate_with(count) >= most)
    rate = min(most, rate_with(num_decodes))
    tpot = _step_seconds(engine, lengths, num_decodes)
    queue = (
        users / rate
        - prefill
        - (lengths.output - 1) * tpot
        + bunching * max(0, users / num_prefill_engines - 1) * alone
    )
    return Steady(queue=queue, prefill=prefill, tpot=tpot, requests_per_s=rate)
