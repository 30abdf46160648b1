"""Reasons not to take a stage's figures at their face value."""

from collections.abc import Iterator

from tokenmill.lab.runs.capacity import load_of
from tokenmill.lab.runs.rows import ServerInfo
from tokenmill.lab.runs.summary import Summary
from tokenmill.lab.runs.tally import StageStats

_SLOW_CONNECT_MS = 250


def _of_load(tally: StageStats, stage: Summary) -> Iterator[str]:
    if stage.client_limited:
        strain = stage.client
        cause = "it ran out of sockets or memory"
        if strain and strain.limited:
            cause = (
                f"it used {strain.cpu_share:.0%} of a core and was stalled for {strain.stalled_share:.0%} of the run, "
                f"at worst for {strain.longest_stall_ms:,.0f} ms"
            )
        yield f"This run is client-limited: {cause}. The server may be faster than these figures."
    if stage.rate_missed and stage.wait_ms:
        rates = ""
        if stage.offered_per_s and stage.sent_per_s:
            rates = f": {stage.offered_per_s:.3g} requests/s were due and {stage.sent_per_s:.3g} were sent"
        yield (
            f"The rate was missed{rates}. Requests waited up to {stage.wait_ms.max:,.0f} ms in the client, "
            "which their latencies include."
        )
    rate = stage.load.get("rate")
    if rate and load_of(stage) < 0.85 * rate:
        yield (
            f"Only {load_of(stage):.3g} of the {rate:.3g} requests/s asked for were offered, since the run was too "
            "short for the conversations' later turns to build up. Raise --requests or --duration."
        )
    if stage.falling_behind:
        yield "The wait for the first token kept growing, so a longer run at this rate would look worse."
    users = stage.load.get("concurrency")
    if users and tally.requests < users and not stage.interrupted:
        yield f"{tally.requests:,} requests cannot keep {users:,} users busy. Raise --requests."
    if stage.connect_ms and stage.connect_ms.p99 > _SLOW_CONNECT_MS:
        yield f"Opening a connection took up to {stage.connect_ms.max:,.0f} ms; latencies leave out up to 500."


def _of_replies(tally: StageStats, stage: Summary) -> Iterator[str]:
    work = tally.work
    asked = tally.asked
    if tally.estimated:
        yield f"{tally.estimated:,} replies had no usage, so each event counts as a token and prompts as planned."
    if work.output_tokens < 0.9 * asked.output_tokens:
        yield (
            f"Replies had only {work.output_tokens / asked.output_tokens:.0%} of the tokens asked for, so the load was "
            "lighter than the workload's. The endpoint may not honour ignore_eos, or its context may be too short."
        )
    is_off = abs(work.input_tokens - asked.input_tokens) > 0.1 * asked.input_tokens + 20 * work.requests
    if tally.is_text and asked.input_tokens and is_off:
        yield f"The server counted {work.input_tokens / asked.input_tokens:.0%} of the planned prompt tokens."
    if tally.unstreamed > 0.5 * work.requests:
        yield "Most replies came all at once, so something buffers the stream and the time a token means nothing."


def _of_failures(stage: Summary, server: ServerInfo) -> Iterator[str]:
    for failure in stage.failures:
        if failure.status == 400 and any(word in (failure.example or "") for word in ("context", "too long")):
            context = ""
            if server.context:
                context = f" of {server.context:,} tokens"
            yield f"Requests exceeded the context{context}. --length-scale shortens them all alike."
        if failure.status in (404, 405) and not stage.succeeded:
            yield f"The endpoint may lack the {server.api} API or that model. Check the URL, --api and --model."


def cautions(tally: StageStats, stage: Summary, server: ServerInfo) -> list[str]:
    return [*_of_load(tally, stage), *_of_replies(tally, stage), *_of_failures(stage, server)]
