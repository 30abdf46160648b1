"""What other programs rely on is pinned in `surface.txt`, and the docs name all of it."""

import re
from pathlib import Path

import pytest
from support import docs, surface
from support.gateways import Gateway
from support.servers import INSTANT, Server, eventually

from tokenmill.cli.compat.command_line import FLAGS
from tokenmill.telemetry.engine_names import BACKEND_PREFIX, SIGNALS, at_gateway

ROOT = Path(__file__).parents[2]
PAGES = {path: path.read_text() for path in docs.PATHS}


def about_tokenmill(path):
    """In a guide for coming from another engine, the tables' first column has that engine's flags and routes."""
    if path.stem.startswith(("from-", "other-engines-")):
        return re.sub(r"^\|[^|]*", "", PAGES[path], flags=re.MULTILINE)
    return PAGES[path]


DOCS = "\n".join(about_tokenmill(path) for path in PAGES)
QUOTED = " ".join(re.findall(r"`([^`\n]+)`", DOCS))
# Those of other engines, and of the tests.
OTHERS_FLAGS = {"--enable-metrics", "--metrics", "--fail-on-skip"}


@pytest.fixture(scope="module")
def metrics(tiny, tmp_path_factory):
    """Of the backends' repeated series, one stands for all."""
    folder, example = tmp_path_factory.mktemp("surface"), at_gateway("running")
    with Server(tiny, folder, *INSTANT) as server, Gateway(folder, server) as gateway:
        eventually(lambda: example in gateway.request("/metrics").text)
        found = surface.metrics(gateway.request("/metrics").text)
    return {name: own for name, own in found.items() if name == example or not name.startswith(BACKEND_PREFIX)}


def test_the_surface_is_the_pinned_one(metrics, tmp_path):
    parts = {
        "python": surface.python_names(),
        "command": surface.flags(),
        "key": (key for name, kind in surface.FILES.items() for key in surface.keys(kind, name)),
        "route": surface.routes(),
        "header": surface.headers(),
        "variable": surface.variables(),
        "metric": (" ".join([name, kind, *sorted(labels)]) for name, (kind, labels) in metrics.items()),
        "signal": (f"{signal} {kind} {at_gateway(signal)}" for signal, kind in SIGNALS.items()),
        "json": (field for name, kind in surface.RESULTS.items() for field in surface.fields(kind, name)),
    }
    lines = sorted({f"{part} {entry}" for part, entries in parts.items() for entry in entries})
    (now := tmp_path / "surface.txt").write_text("\n".join(lines) + "\n")
    pinned = set(Path(__file__).with_name("surface.txt").read_text().splitlines())
    assert not pinned - set(lines), "These are gone or changed, which would break their users."
    assert not set(lines) - pinned, f"These are new. If they are meant to be public, copy {now} beside this test."


def unnamed(names):
    return {name for name in names if not re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", QUOTED)}


def test_the_docs_name_just_the_headers_and_variables_that_exist():
    named = set(re.findall(f"{surface.HEADER}|{surface.VARIABLE}", DOCS))
    assert named == surface.headers() | surface.variables()


def test_the_docs_name_every_route_signal_key_and_python_name():
    assert not unnamed(SIGNALS)
    assert not unnamed(route.split()[-1] for route in surface.routes())
    assert not unnamed(key.split(".")[-1] for name, kind in surface.FILES.items() for key in surface.keys(kind, name))
    python = (re.match(r"(?:\w+\.)?(\w+)", name)[1] for name in surface.python_names())
    assert not unnamed(name for name in python if name[0] != "_")


def test_the_tables_of_metrics_list_just_those_that_exist(metrics):
    tables = re.findall(r"^\| Prefix `(.*?)`.*\n((?:\|.*\n)+)", DOCS, re.MULTILINE)
    cells = [(prefix, row.split("|")[1]) for prefix, rows in tables for row in rows.splitlines()]
    listed = {prefix + name for prefix, cell in cells for name in re.findall(r"`(\w+)`", cell)}
    listed |= {at_gateway("running"), *re.findall(r"\bprocess_\w+", QUOTED)}
    assert listed == set(metrics)
    # Beside prefixes, these are the gateway's repeats, keys in Valkey and an image's tag.
    others = {"tokenmill:gateway_", "tokenmill:backend_SIGNAL", "tokenmill:version", "tokenmill:fleet"}
    others |= {at_gateway(signal) for signal in SIGNALS}
    assert set(re.findall(r"\btokenmill:[a-z]\w+", DOCS)) <= listed | others


def test_each_route_in_the_docs_exists():
    own = {tuple(route.split()[1:]) for route in surface.routes()}
    named = re.findall(r"`(?:(GET|POST|DELETE) )?(/v1/[\w/]+)[`?]", DOCS) + re.findall(
        r"`(GET|POST|DELETE) (/[\w/]*)", DOCS
    )
    assert not {(method, path) for method, path in named if not any(e[1] == path and method in ("", e[0]) for e in own)}


def test_the_docs_name_every_flag_and_each_flag_in_our_commands_exists():
    own = {
        name: {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        for name, command in surface.commands()
    }
    assert not unnamed(flag for flags in own.values() for flag in flags if flag[:2] == "--" and flag[:5] != "--no-")
    assert set(re.findall(r"`(--[\w-]*\w)(?!-)\b", DOCS)) - set().union(*own.values()) == OTHERS_FLAGS
    for name, rest in re.findall(r"(?:^|`|\$\()tokenmill ([a-z]+)\b([^`\n#]*)", DOCS, re.MULTILINE):
        known = {"--help"}.union(*(flags for path, flags in own.items() if path.split(" ")[0] == name))
        if name == "serve":
            known |= {spelling for spelling, flag in FLAGS.items() if flag.kind != "refused"}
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
    in_index = {path.resolve() for name, path, _ in places if name == "index.md"}
    assert in_index >= set(PAGES) - {ROOT / "README.md", ROOT / "docs/index.md"}
