"""Reads the public surface out of the code."""

import dataclasses
import inspect
import re
import typing

import typer
from pydantic import BaseModel

import tokenmill
from tokenmill import cli
from tokenmill.gateway import routes as gateway
from tokenmill.lab.diagnose.names import MetricNames
from tokenmill.lab.evals.suite import SuiteFile
from tokenmill.lab.plan.hardware import Catalogue
from tokenmill.lab.workload.schema import Workload
from tokenmill.net import page
from tokenmill.server import about
from tokenmill.server import routes as server
from tokenmill.server.work.videos import Jobs
from tokenmill.settings import EngineSettings, tasks
from tokenmill.settings.fleet import Fleet
from tokenmill.telemetry.metrics import Metrics
from tokenmill.telemetry.serving import ServerMetrics
from tokenmill.telemetry.stages import StageMetrics

FILES = {"workload": Workload, "fleet": Fleet, "suite": SuiteFile, "hardware": Catalogue, "metric-names": MetricNames}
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
    named = [(method, re.sub(r"\{(\w+).*?\}", lambda found: found[1].upper(), path)) for method, path in own]
    yield from (f"server {method} {path}" for method, path in named if path not in _INTERNAL)
    for method, path in {*named, *((own[0], path) for path, own in gateway._ROUTES.items())}:
        if path not in _INTERNAL and gateway.find_route(path, method)[0] == method:
            yield f"gateway {method} {path}"


def server_metrics():
    """The text of each kind of server's page, with everything that can appear on it."""
    (full := Metrics("m", 8, 8, {"num_gpu_blocks": "8"}, pulls=True)).used_gpu(1, 1, 1)
    full.ranks.started([1], 1)
    full.ranks.used(0, 1, [1])
    StageMetrics(full, "generate")
    yield full.render(0, 0, 0).decode()
    for task in tasks.ROUTES:
        StageMetrics(own := ServerMetrics("m"), task)
        yield own.text(0, 0).decode()


def metrics(pages):
    return {found for text in pages for found in re.findall(r"^# TYPE (.*)", text, re.MULTILINE)}
