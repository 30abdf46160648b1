"""Answers `tokenmill plan`."""

import math

from msgspec.structs import replace

from tokenmill.errors import SettingsError
from tokenmill.kv.spec import BLOCK_SIZE, blocks_for
from tokenmill.lab.plan import roofline
from tokenmill.lab.plan.budgets import budgets
from tokenmill.lab.plan.commands import commands
from tokenmill.lab.plan.cpu_engine import CAPACITY_ERROR
from tokenmill.lab.plan.demand import read_demand
from tokenmill.lab.plan.economics import against_api, hosting
from tokenmill.lab.plan.forecast import Forecast
from tokenmill.lab.plan.gpu_engine import kv_width_of
from tokenmill.lab.plan.hardware import CPU, load_catalogue
from tokenmill.lab.plan.layout import Layout
from tokenmill.lab.plan.notes import notes
from tokenmill.lab.plan.problem import Problem
from tokenmill.lab.plan.remedies import remedies
from tokenmill.lab.plan.result import DeviceMemory, LayoutChoice, Plan, Prediction, TrafficSummary
from tokenmill.lab.plan.search import candidates, search
from tokenmill.lab.plan.subject import find_subject
from tokenmill.lab.traffic.source import open_source
from tokenmill.lab.workload.schema import Workload
from tokenmill.settings.lab import PlanSettings

_STEP_SIZES = (1, 8, 64, 512)
# About a minute of simulating.
_MAX_EFFORT = 10_000_000


def make_plan(model: str | None, settings: PlanSettings, workload: Workload) -> Plan:
    model = model or workload.model
    if not model:
        raise SettingsError("Give a MODEL: a Hugging Face Hub id, a folder or a config.json.")
    if settings.prefill_decode and (settings.pipeline_parallel_size or 1) > 1:
        raise SettingsError("--prefill-decode cannot be planned together with --pipeline-parallel-size.")
    if settings.draft_cost and settings.draft_acceptance is None:
        raise SettingsError("--draft-cost needs --draft-acceptance.")
    catalogue = load_catalogue(settings.hardware)
    gpu = settings.gpu and catalogue.find(settings.gpu)
    revision = settings.revision
    if not revision and model == workload.model:
        revision = workload.revision
    subject = find_subject(model, revision)
    with open_source(workload) as source:
        demand = read_demand(workload, source)
        lengths = demand.lengths
        is_plain = demand.users and not demand.think and demand.longest == lengths.prompt + lengths.output
        simulates = bool(settings.workload or settings.sweep or lengths.cached or not is_plain)
        problem = Problem(subject, demand, catalogue, settings, simulates)
        _check_context(problem)
        if gpu and not settings.search:
            return _plan(problem, problem.given_layout(gpu))
        return _search(problem)


def _check_context(problem: Problem) -> None:
    asked = problem.settings.max_model_len
    supported = problem.subject.anatomy.max_model_len
    lengths = problem.demand.lengths
    if asked and supported and asked > supported:
        raise SettingsError(f"--max-model-len is {asked:,}, but the model supports {supported:,} tokens.")
    tokens = lengths.prompt + lengths.output
    if tokens > problem.context:
        limit = "--max-model-len is" if asked else "the model supports"
        raise SettingsError(f"A request and its reply average {tokens:,} tokens, but {limit} {problem.context:,}.")


def _search(problem: Problem) -> Plan:
    layouts = candidates(problem)
    loading = [layout for layout in layouts if problem.loads(layout)]
    options = search(problem, loading)
    if options:
        plan = _plan(problem, *options[0], searched=True)
    else:
        plan = _plan(problem, _nearest(problem, layouts, loading), searched=True)
    if not problem.settings.gpu:
        refusal = problem.refusal(next(iter(problem.catalogue.gpus)))
        if refusal:
            plan.notes.append(f"No GPU was searched. {refusal}")
    plan.options = [
        LayoutChoice(
            layout=layout,
            devices=layout.devices,
            hour=problem.hour(layout) or 0,
            ttft_ms=forecast.ttft_ms,
            tpot_ms=forecast.tpot_ms,
            method=forecast.method,
        )
        for layout, forecast in options
    ]
    if problem.demand.workload.prices.hour is not None:
        plan.notes.append("A search uses the catalogue's prices, since prices.hour is for one given deployment.")
    return plan


def _nearest(problem: Problem, layouts: list[Layout], loading: list[Layout]) -> Layout:
    """The fastest with next to no load on it, or else the one that lacks the least memory."""
    if not loading:
        return max(layouts, key=lambda layout: (problem.engine(layout).memory.kv, -layout.devices))

    def miss(layout: Layout) -> tuple[float, int]:
        formula = problem.forecaster(layout).formula
        overruns = [(each.value or 0) / each.limit for each in formula.checks(formula.at(1))]
        return max(overruns, default=0), layout.devices

    replicas = problem.settings.replicas or problem.demand.users or math.ceil(problem.demand.rate or 1)
    return replace(min(loading, key=miss), replicas=replicas)


def _plan(problem: Problem, layout: Layout, forecast: Forecast | None = None, searched: bool = False) -> Plan:
    plan = _memory(problem, layout)
    engine = problem.engine(layout)
    if problem.loads(layout):
        forecaster = problem.forecaster(layout)
        simulates = problem.simulates and forecaster.effort(layout.replicas) <= _MAX_EFFORT
        if not forecast and simulates:
            forecast = forecaster.by_simulation(layout.replicas)
        elif not forecast:
            forecast = forecaster.by_formula(layout.replicas)
        plan.capacity = forecaster.capacity(layout.replicas, problem.settings.sweep)
        _add_speed(plan, problem, forecast)
        _add_costs(plan, problem, forecast, searched)
        if layout.gpu == CPU:
            per_node = 1
        else:
            per_node = problem.catalogue.gpus[layout.gpu].per_node
        plan.commands = commands(problem.subject, layout, engine, problem.settings, per_node)
    plan.notes = [*notes(problem, layout, forecast), *plan.notes]
    return plan


def _memory(problem: Problem, layout: Layout) -> Plan:
    subject = problem.subject
    demand = problem.demand
    settings = problem.settings
    engine = problem.engine(layout)
    anatomy = subject.anatomy
    memory = engine.memory
    tokens = problem.conversation_tokens
    shortfall = problem.shortfall(layout)
    kv = max(0, memory.kv)
    conversation_bytes = engine.conversation_bytes(tokens)
    if layout.gpu != CPU:
        width = kv_width_of(settings)
        conversation_bytes = anatomy.conversation_bytes(
            blocks_for(tokens) * BLOCK_SIZE, width, 1, settings.free_windows
        )
    from_files = subject.file_bytes and layout.gpu != CPU and layout.quantization == subject.stored.name
    headroom = max(0, memory.total - memory.weights - memory.overhead - kv)
    return Plan(
        model=subject.name,
        family=anatomy.family,
        parameters=anatomy.num_parameters,
        active_parameters=anatomy.num_active_parameters,
        licence=subject.licence,
        traffic=TrafficSummary(
            users=demand.users,
            requests_per_s=demand.rate,
            input_tokens=demand.lengths.prompt,
            output_tokens=demand.lengths.output,
            reusable_share=demand.reusable_share,
        ),
        layout=layout,
        devices=layout.devices,
        fits=not shortfall,
        shortfall_bytes=shortfall,
        would_fit=remedies(problem, layout) if shortfall else [],
        weights_bytes=engine.weights_bytes,
        weights_from="files" if from_files else "config",
        kv_bytes_per_token=engine.kv_bytes_per_token,
        conversation_tokens=tokens,
        conversation_bytes=conversation_bytes,
        conversations_that_fit=engine.conversations(tokens),
        memory=DeviceMemory(
            total_bytes=memory.total,
            weights_bytes=memory.weights,
            overhead_bytes=memory.overhead,
            kv_bytes=kv,
            headroom_bytes=headroom,
        ),
        decode_step_bytes={size: round(engine.step_bytes(size)) for size in _STEP_SIZES},
    )


def _prediction(layout: Layout, forecast: Forecast, draft_acceptance: float | None) -> Prediction:
    if layout.gpu == CPU and draft_acceptance is not None:
        basis = f"this machine's kernels, timed on the model's shape, with {draft_acceptance:.0%} of drafts accepted"
        return Prediction(forecast.method, basis)
    if layout.gpu == CPU:
        basis = "this machine's kernels, timed on the model's shape, with no speculation"
        return Prediction(forecast.method, basis, capacity_error=CAPACITY_ERROR)
    basis = "a roofline fitted to vLLM, SGLang and TensorRT-LLM on H100 and H200"
    if layout.gpu not in roofline.MEASURED_GPUS or layout.split or layout.pipeline_parallel_size > 1:
        basis += "; nothing like this layout was measured, so its error may be larger"
    return Prediction(
        method=forecast.method, basis=basis, tpot_error=roofline.TPOT_ERROR, ttft_error=roofline.TTFT_ERROR
    )


def _add_speed(plan: Plan, problem: Problem, forecast: Forecast) -> None:
    plan.prediction = _prediction(plan.layout, forecast, problem.settings.draft_acceptance)
    plan.ttft_ms = forecast.ttft_ms
    plan.tpot_ms = forecast.tpot_ms
    plan.requests_per_s = forecast.requests_per_s
    plan.goodput_per_s = forecast.requests_per_s * forecast.good_share
    plan.output_tokens_per_s = forecast.requests_per_s * problem.demand.lengths.output
    plan.targets = forecast.checks
    plan.targets_met = forecast.met
    plan.overloaded = forecast.overloaded
    if forecast.ttft_ms is not None:
        plan.budgets = budgets(forecast, problem.demand.groups[0], problem.settings.network_ms)
    if forecast.simulated:
        summary = forecast.simulated.summary
        plan.percentiles = {name: getattr(summary, name) for name in ("ttft_ms", "tpot_ms", "e2e_ms")}
        plan.cache_hit_share = summary.cache_hit_share


def _add_costs(plan: Plan, problem: Problem, forecast: Forecast, searched: bool) -> None:
    prices = problem.demand.workload.prices
    lengths = problem.demand.lengths
    currency = prices.currency
    hour = prices.hour
    if hour is None or searched:
        currency = problem.catalogue.currency
        hour = problem.hour(plan.layout)
    if hour is None:
        plan.notes.append(f"{plan.layout.gpu} has no price. Give one in --hardware, or as prices.hour.")
    elif currency.upper() != prices.currency.upper() and (prices.input is not None or prices.monthly_overhead):
        plan.notes.append(
            f"No cost is given, since the catalogue is in {currency} and the workload in {prices.currency}. "
            "Give prices in one currency with --hardware."
        )
    else:
        plan.cost = hosting(prices, currency, hour, forecast.requests_per_s, lengths)
        if prices.input is not None and plan.capacity:
            rates = problem.demand.rate or forecast.requests_per_s, plan.capacity.requests_per_s
            plan.api = against_api(prices, plan.cost, lengths, *rates, forecast.met)
