"""Collects the facts from a live server, a saved page of metrics or a run's record."""

import asyncio
import contextlib
import re
import time
from pathlib import Path

import uvloop
from yarl import URL

from tokenmill.errors import EndpointError, FileError, SettingsError, TokenmillError
from tokenmill.escaping import printable
from tokenmill.lab.client.discover import discover
from tokenmill.lab.client.endpoint import Endpoint, check_url
from tokenmill.lab.client.session import Session
from tokenmill.lab.diagnose.client import ClientSample
from tokenmill.lab.diagnose.facts import Facts
from tokenmill.lab.diagnose.names import load_names
from tokenmill.lab.diagnose.window import Window
from tokenmill.lab.measure import key_of
from tokenmill.lab.plan.demand import read_demand
from tokenmill.lab.report.wording import load_text
from tokenmill.lab.runs.capacity import held, load_of
from tokenmill.lab.runs.record import read_rows
from tokenmill.lab.runs.rows import MetricsRow, RequestRow, StageRow
from tokenmill.lab.runs.run import RecordedRun, load_run
from tokenmill.lab.traffic.source import open_source
from tokenmill.lab.workload.file import load_workload, read_changes
from tokenmill.lab.workload.schema import Workload
from tokenmill.net.client import MAX_BODY_BYTES, describe_os_error
from tokenmill.settings.lab import DiagnoseSettings
from tokenmill.telemetry.engine_names import KNOWN, SIGNALS, Names
from tokenmill.telemetry.engines import Scrape, parse_samples
from tokenmill.textfiles import decode_text

_SCRAPES = 100
_MIN_PAUSE_S = 0.5
_TIMEOUT_S = 10
_ENGINE_SIGNALS = [signal for signal, kind in SIGNALS.items() if kind != "peak"]
Samples = dict[str, float]


def _is_url(text: str) -> bool:
    return "://" in text or (not Path(text).exists() and bool(re.match(r"localhost\b|[^/]+:\d+(/|$)", text)))


def _page(data: bytes, place: str) -> Samples:
    # Files and URLs are both read only this far.
    if len(data) >= MAX_BODY_BYTES:
        raise FileError(f"{place} is {MAX_BODY_BYTES >> 20} MiB or more, which is too large for a page of metrics.")
    text = decode_text(data, "replace")
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith("#")]
    samples = parse_samples(text)
    if not samples and lines:
        raise SettingsError(f"{place} is not in Prometheus's text format. It begins: {printable(lines[0])[:80]}")
    return samples


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_BODY_BYTES)
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from None


async def _fetch(session: Session, url: URL) -> Samples:
    place = str(url.with_query(None))
    try:
        status, body = await session.fetch(url, timeout=_TIMEOUT_S)
    except OSError as error:
        raise EndpointError(f"Cannot reach {place}: {session.censor(describe_os_error(error))}.") from None
    # llama.cpp answers 501 unless it was started with --metrics.
    if status in (404, 501):
        return {}
    if status in (401, 403):
        raise EndpointError(f"{place} answered {status}. Check --api-key.")
    if status != 200:
        raise EndpointError(f"{place} answered {status}.")
    return _page(body, place)


async def _gpu_samples(settings: DiagnoseSettings) -> Samples:
    source = settings.dcgm
    if not source:
        return {}
    if _is_url(source):
        url = check_url(source)
        async with Session(Endpoint(url, None), _TIMEOUT_S, settings.ca_file) as session:
            samples = await _fetch(session, url if url.path != "/" else url.with_path("/metrics"))
    else:
        samples = _page(_read(Path(source)), source)
    own = {series: value for series, value in samples.items() if series.startswith("DCGM_")}
    if not own:
        raise SettingsError(f"--dcgm: {source.partition('?')[0]} has no DCGM metrics.")
    return own


def _unknown_format(scrape: Scrape | None) -> str | None:
    """Names the metrics, if there are some but none is a signal."""
    names = []
    if scrape:
        names = [name for name in scrape.metrics if not name.startswith("DCGM_")]
    if not scrape or not names or scrape.signals(_ENGINE_SIGNALS) or any(map(scrape.histogram, SIGNALS)):
        return None
    own = [name for name in names if not name.startswith(("process_", "python_", "go_"))] or names
    return (
        f"Its metrics, such as {', '.join(own[:3])}, are not those of Tokenmill, vLLM, SGLang or llama.cpp. "
        "Map them with --metric-names."
    )


def _reusable_share(facts: Facts, requests: float | None) -> None:
    try:
        with open_source(facts.workload) as source:
            facts.reusable_share = read_demand(facts.workload, source, int(min(requests or 1000, 1000))).reusable_share
    except TokenmillError as error:
        facts.missing.append(f"How much of the prompts repeats. {error}")


async def _watch(text: str, settings: DiagnoseSettings, facts: Facts, names: Names) -> None:
    given = check_url(text)
    is_page = given.path.rstrip("/").endswith("metrics")
    endpoint = Endpoint.parse(str(given.parent if is_page else given), None, key_of(settings), settings.header)
    url = given if is_page else endpoint.root("/metrics")
    facts.source = str(given.with_query(None))
    async with Session(endpoint, _TIMEOUT_S, settings.ca_file) as session:
        first = await _fetch(session, url)
        began = time.monotonic()
        facts.window.add(began, first | await _gpu_samples(settings))
        if not first or _unknown_format(facts.window.last):
            return
        before = Scrape(first, names).signals()
        if "cache_hits" in before and before.get("cache_queries"):
            facts.usual_hit_share = before["cache_hits"] / before["cache_queries"]
        with contextlib.suppress(EndpointError):
            server = await discover(session, None, None)
            facts.settings = server.hardware | server.settings
            facts.simulated = server.simulated
            facts.random_weights = server.random_weights
        while (left := began + settings.duration - time.monotonic()) > 0:
            await asyncio.sleep(min(left, max(_MIN_PAUSE_S, settings.duration / _SCRAPES)))
            try:
                facts.window.add(time.monotonic(), await _fetch(session, url) | await _gpu_samples(settings))
            except TokenmillError as error:
                facts.missing = [f"Some scrapes. {error}"]
                facts.doubts = ["it stopped answering while it was watched."]


def _from_metrics(target: str, settings: DiagnoseSettings, workload: Workload, names: Names) -> Facts:
    window = Window(names)
    facts = Facts(source=target, workload=workload, window=window)
    if _is_url(target):
        uvloop.run(_watch(target, settings, facts, names))
    else:
        window.add(0, _page(_read(Path(target)), target) | uvloop.run(_gpu_samples(settings)))
    unknown = _unknown_format(window.last)
    if unknown:
        raise SettingsError(f"{facts.source}: {unknown}")
    facts.simulated |= any(levels.get("simulated") for levels in window.levels)
    if window.seconds and (window.requests or window.counters.get("output_tokens")):
        facts.assumptions.append(f"The {window.seconds:.3g} s that were watched are typical.")
    elif any(map(window.has, _ENGINE_SIGNALS)):
        if window.seconds and all(each.get("running") or each.get("waiting") for each in window.levels):
            facts.doubts.append(f"it had work for all {window.seconds:.3g} s, but gave no token. It may have stalled.")
        window.widen()
        facts.assumptions.append("No reply was watched, so counts and latencies are those since the engine started.")
    if any(tenant.targets for tenant in workload.traffic.tenants):
        facts.doubts.append("tenants have their own targets, but an engine's metrics do not tell tenants apart.")
    if settings.workload:
        _reusable_share(facts, None)
    else:
        facts.assumptions.append("No --workload was given, so the targets that --set leaves are the default preset's.")
    return facts


def _stage_to_explain(run: RecordedRun) -> int | None:
    """A sweep's is the lightest that broke, since that sets the capacity."""
    measured = [index for index, stage in enumerate(run.stages) if stage.role == "measure"]
    broken = [index for index in measured if not held(run.stages[index]) and not run.stages[index].interrupted]
    if run.header.kind == "sweep" and broken:
        return min(broken, key=lambda index: load_of(run.stages[index]))
    return max(measured or range(len(run.stages)), key=lambda index: (load_of(run.stages[index]), index), default=None)


def from_run(run: RecordedRun, names: Names = KNOWN, gpu: Samples | None = None) -> Facts:
    if run.header.kind == "eval":
        raise SettingsError(f"{run.path} is a run of eval, which has no timings. Give a run of bench.")
    server = run.header.server
    facts = Facts(
        source=str(run.path),
        workload=run.workload,
        window=Window(names),
        engine=server.engine,
        simulated=run.simulated,
        random_weights=run.random_weights,
    )
    facts.settings = server.hardware | server.settings
    facts.assumptions += run.warnings
    wanted = _stage_to_explain(run)
    if wanted is None:
        return facts
    client = ClientSample(run.workload, run.stages[wanted])
    facts.client = client
    stage = -1
    series = dict(gpu or {})
    for row in read_rows(run.path):
        stage += isinstance(row, StageRow)
        if stage == wanted and isinstance(row, RequestRow):
            client.add(row)
        elif stage == wanted and isinstance(row, MetricsRow):
            series = series | row.samples
            facts.window.add(row.at_s, series)
    if gpu and not facts.window.last:
        facts.window.add(0, gpu)
    if gpu:
        facts.assumptions.append("The DCGM metrics were taken under this same load.")
    if run.header.kind == "sweep":
        facts.assumptions.append(f"Of the sweep's stages, this is the one at {load_text(client.summary)}.")
    unknown = _unknown_format(facts.window.last)
    if unknown:
        facts.missing.append(f"The engine's side. {unknown}")
    _reusable_share(facts, facts.requests)
    return facts


def gather(target: str, settings: DiagnoseSettings) -> Facts:
    names, own = load_names(settings.metric_names)
    is_live = _is_url(target)
    changes = read_changes(settings.set)
    if not is_live:
        given = sorted(settings.model_fields_set & {"duration", "api_key", "header"})
        if given:
            raise SettingsError(f"--{given[0].replace('_', '-')} applies only to a URL.")
    if is_live or not _read(Path(target)).lstrip().startswith(b"{"):
        facts = _from_metrics(target, settings, load_workload(settings.workload, changes), names)
    elif changes and not settings.workload:
        raise SettingsError("A run has its own targets. To judge it by others, give --workload as well as --set.")
    else:
        workload = None
        if settings.workload:
            workload = load_workload(settings.workload, changes)
        run = load_run(Path(target), workload)
        if run.workload.task != "generate":
            raise SettingsError(f"Only a language model's run can be diagnosed. {target} times each stage itself.")
        if settings.workload and run.header.kind == "sweep":
            raise SettingsError("A sweep is steered by its own targets, so it cannot be judged by another workload.")
        facts = from_run(run, names, uvloop.run(_gpu_samples(settings)))
    if not facts.engine and facts.window.last:
        facts.engine = facts.window.last.engine
    absent = {signal: name for signal, name in own.items() if not facts.window.has(signal)}
    facts.missing += [f"{name}, which --metric-names gives for {signal}." for signal, name in absent.items()]
    return facts
