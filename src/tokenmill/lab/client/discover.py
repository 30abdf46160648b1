"""Asks an endpoint what it is. No request here generates anything."""

import contextlib
import json
import re
from typing import Any

from yarl import URL

from tokenmill.errors import EndpointError
from tokenmill.escaping import printable
from tokenmill.lab.client.bodies import anthropic_body
from tokenmill.lab.client.reply import GenerationRequest
from tokenmill.lab.client.session import Session
from tokenmill.lab.client.stream import error_text
from tokenmill.lab.runs.rows import ServerInfo
from tokenmill.lab.traffic.text import TokenCalibration, made_up
from tokenmill.net.client import describe_os_error
from tokenmill.telemetry.engine_names import ENGINES, GATEWAY

_OWNERS = ENGINES | {GATEWAY: GATEWAY}
_SECRET = re.compile(r"key$|keys$|secret|password|(^|_)token$|credential", re.I)
# What differs between two starts of one configuration.
_INCIDENTAL = re.compile(r"(^|_)(host|port|seed|addr|time)$|^(status|version|revision)$")


def _section(value: Any, *names: str) -> dict[str, Any]:
    for name in names:
        value = value.get(name) if isinstance(value, dict) else None
    if not isinstance(value, dict):
        return {}
    return value


def _text(value: object) -> str | None:
    if not isinstance(value, str):
        return None
    return printable(value)[:200] or None


def _count(*values: object) -> int | None:
    return next((value for value in values if type(value) is int and value > 0), None)


def _scalars(values: dict[str, Any]) -> dict[str, str | int | float | bool]:
    return {
        printable(name): printable(value)[:200] if isinstance(value, str) else value
        for name, value in values.items()
        if isinstance(value, str | int | float) and not _SECRET.search(name) and not _INCIDENTAL.search(name)
    }


async def _json(session: Session, url: URL, body: object = None) -> dict[str, Any]:
    """Empty if the endpoint has no such answer."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        status, data = await session.fetch(url, body)
        if status != 200:
            return {}
        return _section(json.loads(data))
    return {}


async def _cards(session: Session, flag: str) -> list[dict[str, Any]]:
    try:
        status, data = await session.fetch(session.endpoint.route("/models"))
    except OSError as error:
        raise EndpointError(f"Cannot reach {session.endpoint}: {session.censor(describe_os_error(error))}.") from None
    if status == 401:
        if session.endpoint.key:
            advice = "Check the key."
        else:
            advice = f"Give {flag}api-key."
        raise EndpointError(f"{session.endpoint} answered 401: {session.censor(error_text(data))} {advice}")
    with contextlib.suppress(ValueError, RecursionError, TypeError):
        return [card for card in _section(json.loads(data)).get("data", []) if _text(_section(card).get("id"))]
    return []


def _choose(names: list[str], given: str | None, planned: str | None, flag: str) -> str | None:
    if given or not names:
        return given or planned
    listed = ", ".join(map(printable, names[:8]))
    if len(names) > 8:
        listed += ", ..."
    if planned and planned not in names:
        raise EndpointError(f"The workload is for {planned}, but the endpoint lists {listed}. Give {flag}model.")
    if not planned and len(names) > 1:
        raise EndpointError(f"The endpoint lists several models, so give {flag}model: {listed}.")
    return planned or names[0]


async def discover(session: Session, model: str | None, planned: str | None, flag: str = "--") -> ServerInfo:
    """Also sets the session's model and API. The `planned` model, unlike a given one, must be listed."""
    cards = await _cards(session, flag)
    root = session.endpoint.root
    engine = None
    if cards:
        engine = _OWNERS.get(str(cards[0].get("owned_by")))
    if not session.endpoint.api and cards and cards[0].get("type") == "model" and "object" not in cards[0]:
        session.api = "messages"
    info: dict[str, Any] = {}
    if engine in ("tokenmill", GATEWAY):
        info = await _json(session, root("/server_info"))
    elif engine == "sglang":
        info = await _json(session, root("/server_info")) or await _json(session, root("/get_server_info"))
        info |= {"settings": dict(info), "model": info.get("model_path")}
    elif engine == "vllm":
        info = await _json(session, root("/version"))
    elif engine == "llama.cpp":
        props = await _json(session, root("/props"))
        slot = _section(props, "default_generation_settings")
        slots = {"slots": props.get("total_slots"), "n_ctx": slot.get("n_ctx")}
        info = {"version": props.get("build_info"), "model": props.get("model_path"), "settings": slots}

    names = [card["id"] for card in cards]
    weights = _text(info.get("model"))
    # One engine's several names are aliases, and a workload may name the weights behind them.
    if weights and planned not in names:
        names = names[:1]
        if planned == weights:
            planned = None
    session.model = _choose(names, model, planned, flag)
    card = next((card for card in cards if card["id"] == session.model), cards[0] if weights else {})
    settings = _scalars(_section(info, "settings"))
    return ServerInfo(
        url=str(session.endpoint),
        api=session.api,
        model=session.model and printable(session.model),
        weights=weights or _text(card.get("root")),
        revision=_text(info.get("revision")),
        engine=engine,
        version=_text(info.get("version")),
        context=_count(settings.get("n_ctx"), card.get("max_model_len"), card.get("max_input_tokens")),
        task=_text(card.get("task")),
        simulated=card.get("simulated") is True,
        random_weights=card.get("random_weights") is True,
        settings=settings,
        hardware=_scalars(_section(info, "hardware")),
    )


async def count_tokens(session: Session, server: ServerInfo, messages: list[dict[str, Any]]) -> int | None:
    named = {"model": session.model} if session.model else {}
    url = session.endpoint.root("/tokenize")
    text = "\n".join(message["content"] for message in messages)
    if server.engine == "llama.cpp":
        if session.api != "completions":
            rendered = await _json(session, session.endpoint.root("/apply-template"), {"messages": messages})
            text = rendered.get("prompt", text)
        tokens = (await _json(session, url, {"content": text, "add_special": True})).get("tokens")
        if not isinstance(tokens, list):
            return None
        return _count(len(tokens))
    if server.engine:
        plain = session.api == "completions" or server.engine == "sglang"
        return _count(
            (await _json(session, url, named | ({"prompt": text} if plain else {"messages": messages}))).get("count")
        )
    if session.api == "messages" and server.context:
        body = named | anthropic_body(GenerationRequest(messages, 1))
        del body["max_tokens"]
        return _count(
            (await _json(session, session.endpoint.route("/messages/count_tokens"), body)).get("input_tokens")
        )
    return None


async def measure_gauge(session: Session, server: ServerInfo) -> TokenCalibration:
    """Learns how the endpoint counts our words, if it has a route that counts."""

    async def count(*words: int) -> int | None:
        roles = ("system", "user")[-len(words) :]
        messages = [{"role": role, "content": made_up([0], [n])} for role, n in zip(roles, words, strict=True)]
        return await count_tokens(session, server, messages)

    short = await count(1)
    long = await count(1001)
    if not short or not long or long <= short:
        return TokenCalibration()
    ratio = (long - short) / 1000
    both = await count(1, 1) or short
    return TokenCalibration(
        tokens_a_word=ratio, template=max(0, round(short - ratio)), template_with_system=max(0, round(both - 2 * ratio))
    )
