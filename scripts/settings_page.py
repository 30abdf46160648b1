"""Rewrites the tables in docs/reference from the code's declarations."""

import inspect
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import typer
from fields_page import field_tables

from tokenmill.cli import build
from tokenmill.cli.compat.flag import Flag
from tokenmill.cli.compat.llama_cpp import LLAMA_CPP
from tokenmill.cli.compat.vllm import VLLM
from tokenmill.cli.flags import choices_of, default_of, flag_of, option_of
from tokenmill.lab.workload import schema
from tokenmill.settings import (
    EngineSettings,
    QualitySettings,
    ServeSettings,
    control,
    fleet,
    gateway,
    lab,
    managed,
    media,
    platform,
)
from tokenmill.settings.values import Section

DOCS = Path(__file__).parent.parent / "docs" / "reference"
_COMMON = ("`--json`", "`--config`")
MARK = "<!-- What follows is written by scripts/settings_page.py. -->\n"


def table(title: str, settings: type[Section], names: list[str], spell: Callable[[str], str] = flag_of) -> str:
    rows = []
    for name in names:
        field = settings.model_fields[name]
        choices = () if field.default == {} else choices_of(field)
        listed = f" One of {', '.join(choices)}." if choices else ""
        rows.append(f"| `{spell(name)}` | {default_of(field)} | {field.description}{listed} |\n")
    return f"\n## {title}\n\n| Setting | Default | Meaning |\n|---|---|---|\n{''.join(rows)}"


def own(settings: type[Section], *bases: type[Section]) -> list[str]:
    return [name for name in settings.model_fields if not any(name in base.model_fields for base in bases)]


def settings_tables() -> list[str]:
    return [
        table("Engine", EngineSettings, own(EngineSettings)),
        table("Server", ServeSettings, own(ServeSettings, EngineSettings, media.MediaSettings)),
        table("Server, for more than text", ServeSettings, own(media.MediaSettings)),
        table("Quality", QualitySettings, own(QualitySettings, EngineSettings)),
        *(
            table(title, settings, own(settings, *bases), option_of)
            for title, settings, *bases in (
                ("plan, bench, eval, diagnose and tune", lab.WorkloadSettings),
                ("bench, eval, smoke and diagnose", lab.AccessSettings),
                ("bench, eval and smoke", lab.EndpointSettings, lab.AccessSettings),
                ("bench and eval", lab.RunSettings, lab.EndpointSettings, lab.WorkloadSettings),
                ("plan", lab.PlanSettings, lab.WorkloadSettings),
                ("bench", lab.BenchSettings, lab.RunSettings),
                ("eval", lab.EvalSettings, lab.RunSettings),
                ("smoke", lab.SmokeSettings, lab.EndpointSettings),
                ("diagnose", lab.DiagnoseSettings, lab.WorkloadSettings, lab.AccessSettings),
                ("tune", lab.TuneSettings, lab.WorkloadSettings),
                ("compare", lab.CompareSettings),
                ("gateway, keys, usage and probe", gateway.StoreSettings),
                ("gateway", gateway.GatewaySettings, gateway.StoreSettings),
                ("keys create", gateway.KeySettings, gateway.StoreSettings),
                ("usage", gateway.UsageSettings, gateway.StoreSettings),
                ("probe", gateway.ProbeSettings, gateway.StoreSettings),
                ("up, rollout and rollout undo", control.ChangeSettings),
                ("up and rollout", control.FileSettings, control.ChangeSettings),
                ("up", control.UpSettings, control.FileSettings),
                ("rollout undo", control.UndoSettings, control.ChangeSettings),
                ("logs", control.LogsSettings),
                ("down", control.DownSettings),
            )
        ),
    ]


def workload_tables() -> list[str]:
    sections = {name: field.annotation for name, field in schema.Workload.model_fields.items() if not field.examples}
    tables = [table("Top-level keys", schema.Workload, [n for n in own(schema.Workload) if n not in sections], str)]
    for name, part in sections.items():
        tables.append(table(f"`{name}`", part, own(part), str))
        if part is schema.Traffic:
            tables.append(table("A tenant", schema.Tenant, own(schema.Tenant, schema.RequestShape), str))
    return tables


def fleet_tables() -> list[str]:
    parts = {
        "Top-level keys": fleet.Fleet,
        "A hardware class": platform.Hardware,
        "A cluster": platform.Cluster,
        "A region": platform.RegionLimits,
        "`kubernetes`": platform.Kubernetes,
        "`kubernetes.volume`": platform.Volume,
        "A deployment": fleet.Deployment,
        "A managed deployment": managed.Managed,
        "A managed deployment or its prefill pool": managed.Workers,
        "`replicas`": managed.Replicas,
        "`autoscale`": managed.Autoscale,
        "`parallel`": managed.Parallel,
        "`selector`": platform.Selector,
        "`resources`": managed.Resources,
        "`rollout`": managed.RolloutRules,
        "`rollout.triggers`": managed.Triggers,
        "A deployment's `prefill`": fleet.Prefill,
        "A service": fleet.Service,
        "A service's `targets`": fleet.Targets,
        "A caller": fleet.CallerQuota,
        "`gateway`": fleet.Gateway,
        "`gateway.store`": fleet.Storage,
        "`gateway.identity`": fleet.Identity,
        "`gateway.identity.oidc`": fleet.Oidc,
        "`gateway.identity.policy`": fleet.Policy,
        "`gateway.timeouts`": fleet.Timeouts,
        "`gateway.queue`": fleet.QueueSettings,
        "`gateway.health`": fleet.Health,
    }
    return [
        table(title, part, own(part, *(each for each in part.__bases__ if each in parts.values())), str)
        for title, part in parts.items()
    ]


def others_flag_tables(engine: str, flags: list[Flag]) -> Iterator[str]:
    headings = {"honoured": "In Tokenmill", "ignored": "Why it is ignored", "refused": "Why, and what to do"}
    for kind, heading in headings.items():
        names_by_meaning: dict[str, list[str]] = {}
        for flag in flags:
            if flag.kind == kind:
                names_by_meaning.setdefault(flag.meaning, []).extend(f"`{name}`" for name in flag.names)
        rows = [f"| {', '.join(names)} | {meaning} |\n" for meaning, names in names_by_meaning.items()]
        yield f"\n## {engine}: {kind}\n\n| Flag | {heading} |\n|---|---|\n{''.join(rows)}"


def command_sections(command: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    inner = getattr(command, "commands", {})
    if path and (command.params or not inner):
        # The rest come from its settings, through `**flags`.
        code = inspect.unwrap(command.callback).__code__
        own = [each for each in command.params if each.name in code.co_varnames[: code.co_argcount]]
        rest = [each for each in command.params if each not in own]
        own += [each for each in rest if each.param_type_name == "argument"]
        rows = [f"| `{spelling(each)}` | {each.help} |\n" for each in own if each.name != "json_file"]
        flags = [f"`{each.opts[0]}`" for each in command.params if each not in own or each.name == "json_file"]
        listed = (
            ", ".join(flags)
            if len(flags) < 32
            else f"{', '.join(each for each in flags if each in _COMMON)} and [its settings](settings.md)"
        )
        yield f"\n## {' '.join(path)}\n\n{command.help}{f' Takes {listed}.' * bool(flags)}\n"
        yield from [f"\n| Argument | Meaning |\n|---|---|\n{''.join(rows)}"] * bool(rows)
    for name, each in inner.items():
        yield from command_sections(each, (*path, name))


def spelling(parameter: Any) -> str:
    names = parameter.opts[:1] if parameter.param_type_name == "option" else []
    return " ".join([*names, (parameter.metavar or "").strip("[]").replace("|", " or ")]).strip()


def main() -> None:
    pages = {"settings": settings_tables(), "workload": workload_tables(), "fleet": fleet_tables()}
    pages["fields"] = field_tables()
    pages["other-engines-flags"] = [*others_flag_tables("vLLM", VLLM), *others_flag_tables("llama-server", LLAMA_CPP)]
    for name, tables in (pages | {"commands": command_sections(typer.main.get_command(build()))}).items():
        path = DOCS / f"{name}.md"
        page = path.read_text().partition(MARK)[0] + MARK + "".join(tables)
        if "--check" not in sys.argv:
            path.write_text(page)
        elif page != path.read_text():
            sys.exit(f"docs/reference/{path.name} is out of date. Run `make format`.")


if __name__ == "__main__":
    main()
