"""A plan as text."""

from collections.abc import Iterator

from tokenmill.escaping import join_lines
from tokenmill.lab.plan.hardware import CPU
from tokenmill.lab.plan.result import Plan
from tokenmill.lab.report.tables import MARKS, spread
from tokenmill.lab.report.wording import check_text, figure, percent
from tokenmill.sizing.memory import format_bytes
from tokenmill.table import Table

_ENGINES = {"vllm": "vLLM", "sglang": "SGLang", "tokenmill": "Tokenmill"}


def _large(count: float) -> str:
    for unit, size in (("trillion", 1e12), ("billion", 1e9), ("million", 1e6)):
        if count >= size:
            return f"{figure(count / size)} {unit}"
    return figure(count)


def _question(plan: Plan) -> Table:
    traffic = plan.traffic
    active = ""
    if plan.active_parameters < 0.7 * plan.parameters:
        active = f", {_large(plan.active_parameters)} active"
    if traffic.users:
        load = f"{traffic.users:,} user{'s' * (traffic.users > 1)}"
    else:
        load = f"{figure(traffic.requests_per_s)} requests/s"
    reuse = ""
    if traffic.reusable_share:
        reuse = f", {percent(traffic.reusable_share)} of it seen before"
    rows = [
        ["Model", f"{plan.model}: {plan.family}, {_large(plan.parameters)} parameters{active}"],
        ["Licence", plan.licence or "unknown: no model card names one"],
        ["Traffic", f"{load}; {traffic.input_tokens:,} tokens in{reuse}, and {traffic.output_tokens:,} out"],
    ]
    return Table([], rows)


def _options(plan: Plan) -> Table | str | None:
    if not plan.options:
        if plan.options is None:
            return None
        return "No layout was found that meets the targets. This one comes nearest."
    rows = [
        [str(each.layout), f"{each.hour:,.2f}", figure(each.ttft_ms), figure(each.tpot_ms), each.method]
        for each in plan.options
    ]
    return Table(
        head=["Predicted to be within target", "Cost an hour", "First token, ms", "ms a token", "By"],
        rows=rows,
        figures=True,
    )


def _memory(plan: Plan) -> Iterator[Table | str]:
    memory = plan.memory
    on_cpu = plan.layout.gpu == CPU
    parts = {
        f"Weights ({format_bytes(plan.weights_bytes)} in all, from the {plan.weights_from})": memory.weights_bytes,
        "Run-time overhead": memory.overhead_bytes,
        f"KV cache ({plan.kv_bytes_per_token:,} bytes a token in all)": memory.kv_bytes,
        "Headroom": memory.headroom_bytes,
        "Free now" if on_cpu else "Total": memory.total_bytes,
    }
    head = ["Memory" if on_cpu else "Memory of each GPU", ""]
    yield Table(head=head, rows=[[name, format_bytes(size)] for name, size in parts.items()], figures=True)
    held = (
        f"A conversation of {plan.conversation_tokens:,} tokens takes {format_bytes(plan.conversation_bytes)}, "
        f"and one engine holds {plan.conversations_that_fit:,}."
    )
    if plan.fits:
        waits = (plan.traffic.users or 0) > plan.conversations_that_fit * plan.layout.replicas
        if waits:
            held += " When they do not all fit, users wait their turn."
        yield f"It fits. {held}"
        return
    short = f"{format_bytes(plan.shortfall_bytes)} too little"
    if not on_cpu:
        short += " on each GPU"
    remedies = [f"  {remedy}" for remedy in plan.would_fit]
    yield join_lines([f"It does not fit: there is {short}. {held} Any one of these would fit:", *remedies])


def _speed(plan: Plan) -> Iterator[Table | str]:
    prediction = plan.prediction
    if not prediction or not plan.capacity:
        return
    errors = "They have not been compared with a measurement."
    if prediction.capacity_error is not None:
        errors = f"Its capacity and rates were within {percent(prediction.capacity_error)} of measured."
    if prediction.tpot_error is not None:
        errors = (
            f"On models left out of the fit, its median error is {percent(prediction.tpot_error)} for the time a "
            f"token and {percent(prediction.ttft_error)} for the first token."
        )
    yield join_lines([f"Speeds are predictions, by {prediction.method} over {prediction.basis}.", errors])
    rows = []
    figures = plan.percentiles
    if figures:
        names = {"First token": "ttft_ms", "Time a token": "tpot_ms", "End to end": "e2e_ms"}
        yield spread("Predicted milliseconds", {label: figures[name] for label, name in names.items()})
    elif not plan.overloaded:
        rows += [
            ["First token", f"{figure(plan.ttft_ms)} ms"],
            ["Time a token", f"{figure(plan.tpot_ms)} ms"],
            ["", "Both are means, which stand in for the targets' percentiles."],
        ]
    bound = ""
    if plan.capacity.method == "formula":
        bound = ", with no bursts; --sweep simulates those"
    steps = plan.decode_step_bytes
    crowd = ""
    if steps[64] > steps[1]:
        crowd = f" for one user, and {format_bytes(steps[64])} for 64"
    rows += [
        ["Throughput", f"{figure(plan.requests_per_s)} requests/s, {figure(plan.output_tokens_per_s)} output tokens/s"],
        ["Goodput", f"{figure(plan.goodput_per_s)} requests/s"],
        ["Capacity", f"{figure(plan.capacity.requests_per_s)} requests/s within target{bound}"],
        ["A step reads", f"{format_bytes(steps[1])} of weights" + crowd],
    ]
    yield Table([], rows)
    checks = [[MARKS[check.met], check_text(check)] for check in plan.targets]
    if plan.overloaded:
        checks.append([MARKS[False], "Requests arrive faster than they are served, so the wait grows without end"])
    yield Table([], checks)
    lines = [[each.phase.capitalize(), figure(each.predicted_ms), figure(each.budget_ms)] for each in plan.budgets]
    if lines:
        yield Table(head=["Milliseconds", "Predicted", "Budget"], rows=lines, figures=True)


def _money(plan: Plan) -> Iterator[Table | str]:
    cost = plan.cost
    if not cost:
        return
    tokens = (
        f"{figure(cost.per_million_output_tokens)} a million output tokens, "
        f"{figure(cost.per_million_tokens)} a million in all"
    )
    rows = [["Hosting", f"{cost.currency} {cost.hour:,.2f} an hour, {cost.month:,.0f} a month; {tokens}"]]
    api = plan.api
    if api:
        rows.append(
            ["The API", f"{cost.currency} {api.month:,.0f} a month, for {_large(api.requests_a_month)} requests"]
        )
        if api.break_even_requests_a_month is not None and api.break_even_tokens_a_month is not None:
            volume = f"{_large(api.break_even_requests_a_month)} requests or {_large(api.break_even_tokens_a_month)}"
            if api.reachable:
                beyond = ""
            else:
                beyond = ", which is more than this layout can serve"
            rows.append(["Break-even", f"{volume} tokens a month{beyond}"])
        verdict: str = api.verdict
        if not plan.targets_met:
            verdict += ": this layout misses the targets"
        rows.append(["Verdict", verdict])
    yield Table([], rows)


def _commands(plan: Plan) -> str:
    lines = []
    for engine, commands in plan.commands.items():
        title = _ENGINES[engine]
        if engine == "tokenmill" and plan.layout.gpu != CPU:
            title += ", which these figures were not fitted to"
        lines += [f"# {title}", *commands.split("\n")]
    return join_lines(lines)


def blocks(plan: Plan) -> list[Table | str | None]:
    notes = join_lines(f"Note: {note}" for note in plan.notes)
    parts = (*_memory(plan), *_speed(plan), *_money(plan))
    return [_question(plan), _options(plan), f"Layout: {plan.layout}", *parts, _commands(plan), notes]
