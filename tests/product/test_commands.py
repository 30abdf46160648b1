"""What all commands do alike."""

import json
import re
import resource
import shutil
import ssl
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import trustme
from support import surface
from support.endpoints import TOKENMILL
from support.gateways import Backend
from support.hub import Hub

from tokenmill import SettingsError
from tokenmill.settings import ServeSettings
from tokenmill.settings.control import LogsSettings
from tokenmill.settings.lab import PlanSettings


@pytest.fixture
def samples(lab, monkeypatch):
    """The folder that commands run in has a file of each format."""
    shutil.copytree(Path(__file__).with_name("formats") / "1", lab.folder, dirs_exist_ok=True)
    for name in ("state", "cache"):
        monkeypatch.setenv(f"XDG_{name.upper()}_HOME", str(lab.folder / name))
    return lab.folder


def test_commands_spell_the_same_things_alike():
    for name, command in surface.commands():
        options = {flag: each for each in command.params for flag in each.opts}
        assert "--json" not in options or options["--json"].metavar == "[FILE]", name
        assert ("--output" in options) == ("-o" in options), name
        assert all(each.help for each in command.params), name


@pytest.mark.parametrize(
    "name", [n for n in ServeSettings.model_fields if re.search("_(ms|timeout|interval|seconds)$", n)]
)
def test_a_duration_takes_any_unit(name):
    needs = {"simulate": True, "role": "decode", "kv_transfer_key": "k" * 16, "pipeline_parallel_size": 2, "model": "m"}
    number = 1500 if name.endswith("_ms") else 1.5
    assert {getattr(ServeSettings.parse(needs | {name: each}), name) for each in ("1.5s", "1500ms", str(number))} == {
        number
    }


@pytest.mark.parametrize("kind", [ServeSettings, PlanSettings])
def test_a_share_may_be_a_percentage(kind):
    needs = {"model": "m"} if kind is ServeSettings else {}
    found = [kind.parse(needs | {"gpu_memory_utilization": e}).gpu_memory_utilization for e in ("85%", "0.85", 0.85, 1)]
    assert found == [0.85, 0.85, 0.85, 1]


def test_a_count_is_not_called_a_size():
    with pytest.raises(SettingsError, match="'5s' is not a whole number"):
        LogsSettings.parse({"tail": "5s"})
    with pytest.raises(SettingsError, match="'5s' is not a size"):
        PlanSettings.parse({"kv_cache_memory_bytes": "5s"})


def test_json_replaces_only_that_commands_earlier_result(lab, samples):
    for _ in range(2):
        lab.run("models", "--json", "models.json")
    assert json.loads(lab.run("models", "list", "--json").partition("\n}\n")[0] + "}")["result_of"] == "models list"
    for name in ("fleet.yaml", "bench.json", "models.json"):
        before = (samples / name).read_bytes()
        assert "no earlier result of diagnose" in lab.run("diagnose", "--json", name, "bench.jsonl", status=1)
        assert (samples / name).read_bytes() == before


def test_json_is_not_written_over_the_same_commands_other_output(lab, samples):
    for command in ("batch requests.jsonl new.jsonl", "bench URL --record new.jsonl"):
        assert "also one of this command's other files" in lab.run(*command.split(), "--json", "new.jsonl", status=1)


def test_report_replaces_only_an_earlier_report(lab, samples):
    before = (samples / "eval.jsonl").read_bytes()
    for flag in ("-o", "--csv"):
        assert "is no earlier" in lab.run("report", "bench.jsonl", flag, "eval.jsonl", status=1)
    assert (samples / "eval.jsonl").read_bytes() == before
    for _ in range(2):
        lab.run("report", "bench.jsonl", "--csv", "rows.csv")


def test_a_dash_is_never_a_files_name(lab):
    for command in (
        "export prometheus -o",
        "tune m -o",
        "batch in.jsonl",
        "bench URL --record",
        "serve m --access-log",
    ):
        assert "cannot be standard output" in lab.run(*command.split(), "-", status=1)
    assert not list(lab.folder.iterdir())
    lab.write("-", "")
    assert "traffic:" in lab.run("init", "-")


@pytest.mark.parametrize("command", ["models", "usage --store gateway.db --records", "export grafana"])
def test_a_full_standard_output_is_one_error(samples, command):
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(
            [*TOKENMILL, *command.split()], cwd=samples, stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert (done.returncode, done.stderr) == (1, "Error: Cannot write to standard output: No space left on device.\n")


def with_room(folder, command, room):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    return subprocess.run([*TOKENMILL, *command.split()], cwd=folder, preexec_fn=limit, capture_output=True, text=True)


@pytest.mark.parametrize("command", ["init --force out", "export grafana --force -o out", "models --json out"])
def test_a_full_disk_leaves_the_earlier_output_or_none(lab, samples, command):
    def files():
        return {path.name: path.read_bytes() for path in samples.iterdir() if path.is_file()}

    for _ in ("with no earlier output", "with one"):
        before, done = files(), with_room(samples, command, 20)
        assert (done.returncode, done.stderr) == (1, "Error: Cannot write out: File too large.\n")
        assert files() == before
        lab.run(*command.split())


def test_output_goes_through_a_link_or_a_stream_and_stays_private(lab):
    (private := lab.write("private", "")).chmod(0o600)
    (link := lab.folder / "link").symlink_to(private)
    lab.run("init", "--force", link)
    assert (link.is_symlink(), stat.S_IMODE(private.stat().st_mode)) == (True, 0o600)
    assert "traffic:" in private.read_text()
    with (lab.folder / "printed").open("w+") as printed:
        subprocess.run([*TOKENMILL, "export", "grafana", "--force", "-o", "/dev/stdout"], stdout=printed, check=True)
        assert json.load(printed)["panels"]


def test_a_new_key_is_private_is_never_written_over_and_is_revoked_if_nobody_got_it(lab):
    store = "--store", lab.folder / "keys.db"
    made = lab.result("keys", "create", "ada", *store)
    assert made["key"].startswith(f"tm_{made['id']}_")
    assert made["key"] not in made["printed"]
    assert stat.S_IMODE(made["path"].stat().st_mode) == 0o600
    assert "only copy" in lab.run("keys", "create", "bo", *store, "--json", made["path"], status=1)
    assert "Others may read it" in lab.run("keys", "create", "bo", *store, "--json", lab.write("empty", ""), status=1)
    with Path("/dev/full").open("w") as full:
        assert subprocess.run([*TOKENMILL, "keys", "create", "cy", *store], stdout=full).returncode == 1
    states = {each["caller"]: each["state"] for each in lab.result("keys", "list", *store)["keys"]}
    assert states == {"ada": "active", "cy": "revoked"}


def test_a_private_authority_can_be_trusted_and_a_url_is_not_taken_for_jsons_file(lab):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1", "localhost").configure_cert(context)
    authority.cert_pem.write_to_path(lab.folder / "ca.pem")
    with Backend(tls=context) as backend:
        assert "certificate" in lab.run("smoke", backend.url, status=1)
        # The mock passes few of the checks.
        assert '"result_of": "smoke"' in lab.run("smoke", "--json", backend.url, "--ca-file", "ca.pem", status=3)
        lab.write("suite.yaml", "cases: [{id: a, prompt: hi, expect: {exact: x}}]")
        both = "eval", backend.url, "suite.yaml", "--ca-file", "ca.pem", "--against", backend.url
        assert "certificate" in lab.run(*both, status=1)
        assert "--against-ca-file: cannot read" in lab.run(*both, "--against-ca-file", "absent.pem", status=1)
        assert "gave no log probabilities" in lab.run(*both, "--against-ca-file", "ca.pem", status=4)


RUN = "kind simulated random_weights record id succeeded failed started server labels workload interrupted warnings"
KEY = "id caller tenant fleet models state created expires revoked"


@pytest.mark.slow
def test_the_keys_of_json_that_the_pinned_surface_does_not_have(lab, samples, tiny, serve, gateway):
    def keys(*arguments, **options):
        result = lab.result(*arguments, **options)
        assert result["version"] == 1
        assert result["result_of"].startswith(arguments[0])
        return set(result) - {"version", "result_of", "printed", "path"}

    def typed(name):
        return {each[1:] for each in surface.fields(surface.RESULTS[name], "") if each.count(".") == 1}

    store, server = ("--store", "gateway.db"), serve("--simulate", "--max-model-len", 1024)
    lab.write("tiny.yaml", f"deployments: {{a: {{model: {tiny}}}}}")
    with Hub() as hub:
        hub.publish("org/tiny", tiny)
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(samples / "hub"), "HF_HUB_OFFLINE": "0"}
        assert keys("pull", "org/tiny", env=env) == {"model", "commit", "licence"}
        assert keys("models", "rm", "org/tiny", env=env) == {"model", "removed_bytes"}
    assert keys("models") == {"models"}
    assert keys("keys", "create", "ada", *store) == {"key", *KEY.split()}
    assert set(lab.result("keys", "list", *store)["keys"][0]) == set(KEY.split())
    assert keys("keys", "revoke", "ada", *store) == {"id", "caller", "was_revoked"}
    assert keys("usage", *store) == {"rows", "total"}
    assert keys("rollout", "history") == {"deployments"}
    assert keys("up", "tiny.yaml", "--dry-run") == {"name", "changes", "warnings", "faults", "deployments"}
    batch = "requests.jsonl", "new.jsonl", "--model", tiny, "--served-model-name", "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert keys("batch", *batch, "--simulate") == {"simulated", "random_weights", "answered", "failed", "earlier"}
    assert keys("quality", tiny, "--context", 64, "--chunks", 1) == {"model", "kv_cache_dtype"} | typed("quality")
    assert keys("smoke", server.url) == {"simulated", "random_weights", "passed", "checks"}
    assert keys("probe", gateway(server).url, status=3) == {"passed", "checks"}
    figures = typed("bench.stages") - {"role", "repeat", "abandoned"}
    assert keys("bench", server.url, "--requests", 1) == {*RUN.split(), "cache", "warmup"} | figures
    assert keys("eval", server.url, "suite.yaml", "--repeats", 1) == {*RUN.split(), "quality"}
    quality = lab.result("eval", server.url, "suite.yaml", "--repeats", 1)["quality"]
    assert set(quality) == typed("eval.quality") | {"met", "groups"}


def test_the_list_of_commands_imports_none_of_them():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tokenmill", "--help"], capture_output=True, text=True
    )
    assert "rollout" in done.stdout
    assert not re.search(r"\| +(pydantic|numpy|rich|yaml|tokenmill\.cli\.\w+)$", done.stderr, re.MULTILINE)
