"""Reads every dialect's controls of reasoning as ours."""

from dataclasses import dataclass
from typing import Any

from tokenmill.errors import InvalidRequestError
from tokenmill.params import Effort
from tokenmill.protocol.body import Body
from tokenmill.protocol.sampling import SamplingFields, read_effort


@dataclass(frozen=True)
class Reasoning:
    effort: Effort | None
    template_kwargs: dict[str, Any]
    is_shown: bool
    ignored: list[str]


def read_reasoning(body: Body, fields: SamplingFields, effort: Effort | None = None) -> Reasoning:
    """A budget goes into `fields`. `effort` is what the API's own field asks for."""
    thinking = body.section("thinking")
    reasoning = body.section("reasoning")
    switches = {}
    if thinking.unread():
        kind = thinking.choice("type", ("enabled", "adaptive", "disabled")) or thinking.required("type", str)
        switches[thinking.path("type")] = kind != "disabled"

    spellings = [(body, "reasoning_effort"), (reasoning, "effort")]
    if isinstance(body.peek("think"), str):
        spellings.append((body, "think"))
    for holder, name in spellings:
        if effort is None and name in holder:
            effort = read_effort(holder, name)
            fields.names["reasoning_effort"] = holder.path(name)
        elif holder.peek(name) == effort:
            holder.take(name)

    for holder, name in ((reasoning, "enabled"), (body, "enable_thinking"), (body, "think")):
        if name in holder and (holder, name) not in spellings:
            switches[holder.path(name)] = holder.flag(name)
    if len(set(switches.values())) > 1:
        raise InvalidRequestError(f"{' and '.join(switches)} disagree on whether to think", next(iter(switches)))

    template_kwargs = body.optional("chat_template_kwargs", dict) or {}
    if switches:
        is_on = any(switches.values())
        template_kwargs = {"enable_thinking": is_on} | template_kwargs
        if not is_on:
            effort = "none"
    fields.move(reasoning, "max_tokens", "thinking_token_budget")
    fields.move(thinking, "budget_tokens", "thinking_token_budget")

    hides = [
        not body.flag("include_reasoning", True),
        reasoning.flag("exclude"),
        thinking.choice("display", ("summarized", "omitted")) == "omitted",
    ]
    return Reasoning(
        effort=effort,
        template_kwargs=template_kwargs,
        is_shown=not any(hides),
        ignored=thinking.unread() + reasoning.unread(),
    )
