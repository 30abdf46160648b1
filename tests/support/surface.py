"""Reads the public surface out of the code."""

import dataclasses
import inspect
import re
import typing
from pathlib import Path

import msgspec
import typer
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

import tokenmill
from tokenmill import cli
from tokenmill.fleet.state import ReplicaTemplate
from tokenmill.fleet.status import Status, VersionStatus
from tokenmill.frontend.library import CachedModel
from tokenmill.gateway import routes as gateway
from tokenmill.gateway.observe.metrics import GatewayMetrics
from tokenmill.gateway.observe.state import StateCollector
from tokenmill.gateway.probe import Finding
from tokenmill.gateway.quota.totals import Total
from tokenmill.lab.compare.verdict import Comparison
from tokenmill.lab.diagnose.diagnosis import Diagnosis
from tokenmill.lab.diagnose.names import MetricNames
from tokenmill.lab.evals.smoke import SmokeResult
from tokenmill.lab.evals.suite import SuiteFile
from tokenmill.lab.plan.hardware import Catalogue
from tokenmill.lab.plan.result import Plan
from tokenmill.lab.quality import QuantizationQuality
from tokenmill.lab.runs.capacity import Capacity
from tokenmill.lab.runs.rows import AgreementRow, ServerInfo
from tokenmill.lab.runs.scores import Score
from tokenmill.lab.runs.summary import Summary
from tokenmill.lab.tune.outcome import TuningOutcome
from tokenmill.lab.workload.schema import Workload
from tokenmill.net import page
from tokenmill.protocol import metering
from tokenmill.server import about
from tokenmill.server import routes as server
from tokenmill.server.work.videos import Jobs
from tokenmill.settings import EngineSettings, tasks
from tokenmill.settings.fleet import Fleet
from tokenmill.telemetry.metrics import Metrics
from tokenmill.telemetry.serving import ServerMetrics
from tokenmill.telemetry.stages import StageMetrics

HEADER, VARIABLE = r"X-Tokenmill(?:-[A-Z][a-z]+)+", r"TOKENMILL(?:_[A-Z]+)+"
BETWEEN_PROCESSES = {"X-Tokenmill-Resume", "X-Tokenmill-Meter", "TOKENMILL_RAY_GROUP", "TOKENMILL_RAY_NAMESPACE"}
FILES = {"workload": Workload, "fleet": Fleet, "suite": SuiteFile, "hardware": Catalogue, "metric-names": MetricNames}
# The parts of --json that have a type. `test_commands.py` holds the keys around them.
RESULTS = {
    "status": Status,
    "compare": Comparison,
    "diagnose": Diagnosis,
    "plan": Plan,
    "tune": TuningOutcome,
    "quality": QuantizationQuality,
    "history.deployments": VersionStatus,
    "dry-run.deployments.forms": ReplicaTemplate,
    "smoke.checks": SmokeResult,
    "probe.checks": Finding,
    "models.models": CachedModel,
    "usage.total": Total,
    "bench.stages": Summary,
    "bench.capacity": Capacity,
    "bench.server": ServerInfo,
    "eval.quality": Score,
    "eval.agreement": AgreementRow,
}
# What only the web page uses.
_INTERNAL = {*page.FILES, page.STATS, "/auth", "/auth/login", "/auth/logout"} - {"/"}


def _signature(function):
    own = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for name, each in own.parameters.items() if name != "self"]
    return str(inspect.Signature(bare))


def python_names():
    for name in tokenmill.__all__:
        value = getattr(tokenmill, name)
        yield f"{name}({value.__base__.__name__})" if issubclass(value, Exception) else name
        if dataclasses.is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
        if issubclass(value, BaseModel):
            yield from (f"{name}.{field}" for field in value.model_fields)
            continue
        for member, own in vars(value).items():
            if inspect.isfunction(own) and (member[0] != "_" or (name, member) == ("LLM", "__init__")):
                yield f"{name}.{member}{_signature(own)}"
            elif isinstance(own, property) and member[0] != "_":
                yield f"{name}.{member}"
    yield from (f"LLM({name}=)" for name in EngineSettings.model_fields)


def commands(command=None, path=()):
    command = command or typer.main.get_command(cli.build())
    yield " ".join(path), command
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, (*path, name))


def flags():
    for name, command in commands():
        yield (
            " ".join(
                [
                    "tokenmill",
                    name,
                    *(each.name.upper() for each in command.params if each.param_type_name == "argument"),
                ]
            )
            .replace("  ", " ")
            .strip()
        )
        for option in (each for each in command.params if each.param_type_name == "option"):
            yield from (
                f"tokenmill {name} {flag}".replace("  ", " ") for flag in (*option.opts, *option.secondary_opts)
            )


def keys(kind, path):
    """Of a file, as paths without the names that its author chooses."""
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        for name, field in kind.model_fields.items():
            yield (own := f"{path}.{field.alias or name}")
            yield from keys(field.annotation, own)
    for inner in typing.get_args(kind):
        yield from keys(inner, path)


def routes():
    own = [(method, path) for method, path, _ in (*server.ROUTES, *about.ROUTES, *Jobs().routes())]
    own += [("POST", path) for paths in tasks.ROUTES.values() for path in paths]
    own += [("POST", path) for path in tasks.ALIASES]
    named = [(method, re.sub(r"\{(\w+).*?\}", lambda found: found[1].upper(), path)) for method, path in own]
    yield from (f"server {method} {path}" for method, path in named if path not in _INTERNAL)
    # Only gateways call it, but a proxy in front of a replica must pass it.
    yield f"server POST {metering.ROUTE}"
    for method, path in {*named, *((own[0], path) for path, own in gateway._ROUTES.items())}:
        if path not in _INTERNAL and gateway.find_route(path, method)[0] == method:
            yield f"gateway {method} {path}"


def _registries():
    """Of each kind of server, and of the gateway but for what it gathers at each scrape."""
    (full := Metrics("m", 8, 8, {"num_gpu_blocks": "8"}, pulls=True)).used_gpu(1, 1, 1)
    full.checked_kernels(0)
    full.ranks.started([1], 1)
    full.ranks.used(0, 1, [1])
    StageMetrics(full, "generate")
    yield full.registry
    for task in tasks.ROUTES:
        StageMetrics(own := ServerMetrics("m"), task)
        yield own.registry
    yield GatewayMetrics(None, None, None)._registry


def metrics(gateways_page):
    """Each one's type and labels, by its name."""
    found = {}

    def note(family, labels=()):
        name = family.name + "_total" * (family.type == "counter")
        labels = {*labels, *(label for sample in family.samples for label in sample.labels)} - {"le"}
        found[name] = family.type, labels | found.get(name, ("", set()))[1]

    for collector in (each for registry in _registries() for each in registry._collector_to_names):
        # A series with labels may not exist until it first counts.
        for family in collector.collect() if not isinstance(collector, StateCollector) else ():
            note(family, getattr(collector, "_labelnames", ()))
    for family in text_string_to_metric_families(gateways_page):
        note(family)
    return found


def fields(kind, path):
    """Of JSON, as paths without the names that vary."""
    kind = kind if isinstance(kind, msgspec.inspect.Type) else msgspec.inspect.type_info(kind)
    for field in getattr(kind, "fields", ()):
        yield (own := f"{path}.{field.encode_name}")
        yield from fields(field.type, own)
    inner = [getattr(kind, name, None) for name in ("item_type", "value_type", "type")]
    for each in filter(None, (*inner, *getattr(kind, "types", ()), *getattr(kind, "item_types", ()))):
        yield from fields(each, path)


def _in_source(pattern):
    files = Path(tokenmill.__file__).parent.rglob("*.py")
    return {name for path in files for name in re.findall(pattern, path.read_text())} - BETWEEN_PROCESSES


def headers():
    return _in_source(HEADER)


def variables():
    return _in_source(VARIABLE)
