"""What other programs rely on is pinned in `surface.txt`, and the docs name all of it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import surface
from support.gateways import Backend, Gateway

from tokenmill.settings import ServerSettings
from tokenmill.telemetry.engine_names import SIGNALS

ROOT = Path(__file__).parents[2]
PAGES = {path: path.read_text() for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
DOCS = "\n".join(PAGES.values())
QUOTED = " ".join(re.findall(r"`([^`\n]+)`", DOCS))


@pytest.fixture(scope="module")
def metrics(tmp_path_factory):
    with Backend() as backend, Gateway(tmp_path_factory.mktemp("surface"), backend) as gateway:
        return surface.metrics([gateway.request("/metrics").text, *surface.server_metrics()])


def test_the_surface_is_the_pinned_one(metrics, tmp_path):
    parts = {
        "python": surface.python_names(),
        "command": surface.flags(),
        "key": (key for name, kind in surface.FILES.items() for key in surface.keys(kind, name)),
        "route": surface.routes(),
        "metric": metrics,
        "signal": SIGNALS,
    }
    lines = sorted({f"{part} {entry}" for part, entries in parts.items() for entry in entries})
    (now := tmp_path / "surface.txt").write_text("\n".join(lines) + "\n")
    pinned = set(Path(__file__).with_name("surface.txt").read_text().splitlines())
    assert not pinned - set(lines), "These are gone or changed, which would break their users."
    assert not set(lines) - pinned, f"These are new. If they are meant to be public, copy {now} beside this test."


def unnamed(names):
    return {name for name in names if not re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", QUOTED)}


def test_the_docs_name_every_route_metric_key_and_python_name(metrics):
    assert not unnamed(SIGNALS)
    assert not unnamed(route.split()[-1] for route in surface.routes())
    assert not unnamed(re.sub(r"^\w+:(gateway_)?", "", name.split()[0]) for name in metrics)
    assert not unnamed(key.split(".")[-1] for name, kind in surface.FILES.items() for key in surface.keys(kind, name))
    python = (re.match(r"(?:\w+\.)?(\w+)", name)[1] for name in surface.python_names())
    assert not unnamed(name for name in python if name[0] != "_")


def test_the_docs_name_every_flag_and_each_flag_in_our_commands_exists():
    own = {
        name: {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        for name, command in surface.commands()
    }
    assert not unnamed(flag for flags in own.values() for flag in flags if flag[:2] == "--" and flag[:5] != "--no-")
    for name, rest in re.findall(r"(?:^|`|\$\()tokenmill ([a-z]+)\b([^`\n#]*)", DOCS, re.MULTILINE):
        known = {"--help"}.union(*(flags for path, flags in own.items() if path.split(" ")[0] == name))
        assert name in own
        assert set(re.findall(r"(?<!\S)--[\w-]+", rest.split("'")[0])) <= known, (name, rest)


def test_every_link_in_the_docs_leads_somewhere():
    def anchors(path):
        titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    links = [
        (page, *link.partition("#")[::2])
        for page, text in PAGES.items()
        for link in re.findall(r"\]\((?!http)(.*?)\)", text)
    ]
    places = [(page.name, page.parent / file if file else page, anchor) for page, file, anchor in links]
    assert not [own for own in places if not own[1].exists() or (own[2] and own[2] not in anchors(own[1]))]
    assert {path.resolve() for name, path, _ in places if name == "README.md"} >= set(PAGES) - {ROOT / "README.md"}


def test_commands_spell_the_same_things_alike():
    for name, command in surface.commands():
        options = {flag: each for each in command.params for flag in each.opts}
        assert "--json" not in options or options["--json"].metavar == "[FILE]", name
        assert ("--output" in options) == ("-o" in options), name
        assert all(each.help for each in command.params), name


@pytest.mark.parametrize(
    "name", [n for n in ServerSettings.model_fields if re.search("_(ms|timeout|interval|seconds)$", n)]
)
def test_a_duration_takes_any_unit(name):
    needs = {"simulate": True, "role": "decode", "kv_transfer_key": "k" * 16, "pipeline_parallel_size": 2, "model": "m"}
    number = 1500 if name.endswith("_ms") else 1.5
    assert {getattr(ServerSettings.parse(needs | {name: each}), name) for each in ("1.5s", "1500ms", str(number))} == {
        number
    }


def test_json_replaces_only_an_earlier_result(lab, tmp_path):
    (fleet := tmp_path / "fleet.yaml").write_text("name: mine\n")
    assert "no earlier result" in lab.run("status", "--json", fleet, status=1)
    assert fleet.read_text() == "name: mine\n"
    for _ in range(2):
        lab.run("models", "--json", tmp_path / "models.json")
    assert '"version": 1' in lab.run("models", "--json")
    assert lab.result("models")["version"] == json.loads((tmp_path / "models.json").read_text())["version"] == 1


def test_the_list_of_commands_imports_none_of_them():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tokenmill", "--help"], capture_output=True, text=True
    )
    assert "rollout" in done.stdout
    assert not re.search(r"\| +(pydantic|numpy|rich|yaml|tokenmill\.cli\.\w+)$", done.stderr, re.MULTILINE)
