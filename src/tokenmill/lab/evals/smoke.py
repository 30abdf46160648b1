"""A few checks that find the commonest ways in which a deployment is broken."""

import json
import secrets

import msgspec

from tokenmill.errors import SettingsError
from tokenmill.escaping import printable
from tokenmill.lab.client.discover import discover, measure_gauge
from tokenmill.lab.client.reply import GenerationRequest, Reply
from tokenmill.lab.client.session import Session
from tokenmill.lab.client.tasks import TaskRequest, perform
from tokenmill.lab.runs.rows import ServerInfo
from tokenmill.lab.traffic.media import recordings
from tokenmill.lab.traffic.text import TokenCalibration, made_up
from tokenmill.settings.tasks import ROUTES, Task

_LONG = 4000
# Beyond this, a prompt over the context would be refused for its bytes and prove nothing.
_LONGEST_OVERFLOW = 300_000
_WEATHER = {
    "name": "get_weather",
    "description": "The weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


class SmokeResult(msgspec.Struct):
    check: str
    passed: bool
    detail: str


class SmokeOutcome(msgspec.Struct):
    simulated: bool
    random_weights: bool
    passed: bool
    checks: list[SmokeResult]


def _user(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def _filler(tokens: float, gauge: TokenCalibration) -> list[dict[str, str]]:
    return _user(made_up([secrets.randbits(64)], [max(1, round((tokens - gauge.template) / gauge.tokens_a_word))]))


async def _long_prompt(session: Session, tokens: int, gauge: TokenCalibration) -> tuple[bool, str]:
    reply = await session.ask(GenerationRequest(_filler(tokens, gauge), 8))
    if reply.outcome != "ok":
        return False, reply.failure
    if reply.input_tokens is None:
        return False, "the reply had no usage, so a cut prompt could not be told from a whole one"
    if reply.input_tokens < 0.95 * tokens:
        return False, f"{tokens:,} tokens were sent but {reply.input_tokens:,} counted, so the prompt was cut"
    return True, f"{reply.input_tokens:,} tokens, with the first of the reply after {reply.times[0] - reply.sent:.2f} s"


async def _stream(session: Session) -> tuple[bool, str]:
    reply = await session.ask(
        GenerationRequest(_user("Count from one to forty, in words."), 48, wishes={"ignore_eos": True})
    )
    if reply.outcome != "ok":
        return False, reply.failure
    waited = reply.times[0] - reply.sent
    flowed = reply.times[-1] - reply.times[0]
    # A server that is only fast may fill one read with many events, but not after a long silence.
    at_once = len(reply.times) == 1 or (flowed < waited / 100 and waited > 0.1)
    if at_once and (reply.tokens > 8 or len(reply.text.split()) > 8):
        return False, f"the whole reply came at once after {waited:.2f} s, so something buffers the stream"
    return True, f"{reply.tokens} tokens in {len(reply.times)} events, ending with {reply.finish_reason or '[DONE]'}"


async def _tool_call(session: Session) -> tuple[bool, str]:
    tools = [{"type": "function", "function": _WEATHER}]
    ask = GenerationRequest(
        _user("What is the weather in Lisbon?"), 256, wishes={"temperature": 0}, tools=tools, must_call=True
    )
    reply = await session.ask(ask)
    if reply.outcome != "ok":
        return False, reply.failure
    call = next(iter(reply.calls.values()), None)
    if not call:
        return False, f"a call was required, but the reply was text: {reply.text[:80]!r}"
    try:
        valid = call.name == _WEATHER["name"] and isinstance(json.loads(call.arguments)["city"], str)
    except (ValueError, TypeError, KeyError):
        valid = False
    return valid, f"{call.name}({call.arguments[:80]})" + ("" if valid else " does not fit the tool")


async def _refusal(session: Session, server: ServerInfo, gauge: TokenCalibration) -> tuple[bool, str]:
    plain = await session.ask(GenerationRequest(_user("Hello"), 1))
    if plain.status != 200:
        return False, f"a refusal proves nothing, since even a greeting was {plain.failure}"
    if server.context and server.context <= _LONGEST_OVERFLOW:
        what = "a prompt over the context"
        ask = GenerationRequest(_filler(server.context * 1.1 + 64, gauge), 8)
    else:
        what = "a request with no messages"
        ask = GenerationRequest([], 8)
    reply = await session.ask(ask)
    if reply.status in (400, 413, 422):
        return True, f"{what} got {reply.status}"
    if reply.outcome == "ok":
        return False, f"{what} should get 400, but was answered"
    return False, f"{what} should get 400, but ended as {reply.failure}"


async def _piped(session: Session, task: Task) -> list[SmokeResult]:
    """For a model that is not a language model."""
    texts = {"embed": 2, "rerank": 2, "classify": 2, "transcribe": 0}.get(task, 1) * ["a red boat"]
    fields = {}
    if task in ("image", "video"):
        fields = {"num_inference_steps": 2}
    good = await perform(session, TaskRequest(task=task, texts=texts, file=recordings([])[0], fields=fields), Reply())
    bad = await perform(session, TaskRequest(task=task, texts=[], file=("empty.wav", b"")), Reply())
    took = f"it took {good.ended - good.sent:.2f} s"
    return [
        SmokeResult(
            check="answer",
            passed=good.outcome == "ok",
            detail=took if good.outcome == "ok" else printable(good.failure),
        ),
        SmokeResult(
            check="refusal", passed=bad.status == 400, detail=f"a request with no input got {bad.status or bad.error}"
        ),
    ]


async def _generating(session: Session, server: ServerInfo, long_tokens: int | None) -> list[SmokeResult]:
    gauge = await measure_gauge(session, server)
    tokens = long_tokens or min(_LONG, int(0.9 * (server.context or 2 * _LONG)) - 8)
    found = {
        "long prompt": await _long_prompt(session, tokens, gauge),
        "stream": await _stream(session),
        "tool call": await _tool_call(session),
        "refusal": await _refusal(session, server, gauge),
    }
    return [
        SmokeResult(check=check, passed=passed, detail=printable(detail)) for check, (passed, detail) in found.items()
    ]


async def smoke(session: Session, model: str | None, long_tokens: int | None) -> SmokeOutcome:
    if session.api == "completions":
        raise SettingsError("The completions API has no tool calls to check. Use chat or messages.")
    async with session:
        server = await discover(session, model, None)
        task = next((each for each in ROUTES if each == server.task != "generate"), None)
        if task:
            checks = await _piped(session, task)
        else:
            checks = await _generating(session, server, long_tokens)
    return SmokeOutcome(
        simulated=server.simulated or session.saw_simulated_reply,
        random_weights=server.random_weights or session.saw_random_weights,
        passed=all(check.passed for check in checks),
        checks=checks,
    )
