import json
import shlex
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import yaml
from support.servers import eventually

from tokenmill.lab.tune.engines import TokenmillEngine
from tokenmill.lab.tune.gains import objection
from tokenmill.lab.tune.knobs import Knob
from tokenmill.lab.tune.state import Trial
from tokenmill.lab.tune.tuner import Move, Tuner
from tokenmill.lab.workload.file import load_workload
from tokenmill.settings.lab import TuneSettings

ENGINE = Path(__file__).parents[1] / "support" / "knobbed_engine.py"
# A run of a set length has a goodput that hardly depends on how fast this machine is.
WORKLOAD = """
traffic: {input_tokens: 8, output_tokens: 1}
load: {rate: 32, arrivals: even, requests: 16}
targets: {ttft: {p95: 60s}}
quality: {suite: suite.yaml, min_score: 90%, repeats: 1}
"""
SUITE = """cases:
  - {id: a, prompt: "The capital of France?", expect: {exact: Paris}}
  - {id: b, prompt: "Its capital?", expect: {exact: Paris}}
"""


@pytest.fixture
def tuning(lab):
    lab.write("workload.yaml", WORKLOAD)
    lab.write("suite.yaml", SUITE)

    def arguments(seats="1", weights="full", extra="none"):
        command = shlex.join([sys.executable, str(ENGINE)]) + " {port} . {max_num_seqs} {weights} {extra}"
        knobs = "--knob", f"extra={extra}", "--knob", f"weights={weights}", "--knob", f"max-num-seqs={seats}"
        return "tune", "--workload", "workload.yaml", "--command", command, *knobs

    yield arguments
    eventually(lambda: not [pid for line in starts(lab) for pid in line[:2] if psutil.pid_exists(int(pid))])


def starts(lab):
    path = lab.folder / "started"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def results(found):
    return [(step["knob"], step["value"], step["result"].partition(":")[0]) for step in found["steps"][1:]]


def test_it_follows_the_diagnosis_and_rejects_speed_that_costs_quality(lab, tuning):
    found = lab.result(*tuning(seats="1,4", weights="full,tiny,half", extra="none,broken,dies"))
    assert results(found) == [
        ("max_num_seqs", "4", "kept"),
        ("extra", "broken", "crashed"),
        ("extra", "dies", "crashed"),
        ("weights", "tiny", "faster, but fails the quality bar"),
        ("weights", "half", "kept"),
    ]
    assert found["steps"][1]["because"] == "queueing"
    assert "out of memory" in found["steps"][2]["result"]
    assert (found["confirmation"]["confirmed"], found["targets_met"], found["quality_met"]) == (True, True, True)
    assert found["command"].endswith("8000 . 4 half none")
    assert "fails the quality bar" in (lab.folder / found["report"]).read_text()

    count = len(starts(lab))
    lab.write(found["config"], "edited: by hand")
    again = lab.result(*tuning(seats="1,4", weights="full,tiny,half", extra="none,broken,dies"))
    assert (again["steps"], len(starts(lab))) == (found["steps"], count)
    assert [path.read_text() for path in lab.folder.glob("tuning/config.edited-*")] == ["edited: by hand"]
    assert "another set of knobs" in lab.run(*tuning(seats="1,2"), status=1)


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL])
def test_it_resumes_after_a_signal_which_leaves_no_process(lab, tuning, number):
    arguments = tuning(extra="none,waits")
    with lab.start(*arguments) as process:
        eventually(lambda: (lab.folder / "tuning/trials/002/bench-1.jsonl").exists(), 60)
        assert "Another tuning" in lab.run(*arguments, status=1)
        process.send_signal(number)
        process.communicate()
    assert process.returncode == (130 if number == signal.SIGHUP else -9)
    eventually(lambda: not any(psutil.pid_exists(int(pid)) for pid in starts(lab)[-1][:2]))
    lab.write("go", "")
    found = lab.result(*arguments, status=3)
    assert [line[-1] for line in starts(lab)][:3] == ["none", "waits", "waits"]
    assert found["ended"] == "done"


def test_the_budget_ends_even_a_trial_that_hangs(lab, tuning):
    found = lab.result(*tuning(seats="1,2", extra="waits"), "--budget", 3, status=4)
    assert (found["ended"], found["steps"], found["changes"]) == ("out of time", [], {})
    assert "too short" in found["notes"][0]


def test_a_gain_that_does_not_hold_on_a_fresh_start_is_dropped(lab, tuning):
    found = lab.result(*tuning(seats="2,8", extra="once"), status=3)
    assert (results(found), found["changes"]) == ([("max_num_seqs", "8", "kept")], {})
    assert "Not confirmed" in found["printed"]
    assert "no second start" in found["printed"]


def test_a_baseline_that_answers_nothing_is_an_error(lab, tuning):
    assert "every request failed, as with: busy" in lab.run(*tuning(seats="0,2"), status=1)


def test_a_baseline_that_crashes_is_an_error_and_is_tried_again(lab, tuning):
    for count in (1, 2):
        assert "out of memory" in lab.run(*tuning(seats="1,2", extra="broken"), status=1)
        assert len(starts(lab)) == count


def test_our_engine_gets_a_config_that_serves(lab, tiny, serve):
    simulated = {"simulate": True, "simulate-step-ms": 40, "simulate-token-ms": 0}
    lab.write("poor.yaml", yaml.safe_dump(simulated | {"max-num-seqs": 1, "api-key": "secret", "port": 1}))
    sets = (
        "traffic.output_tokens=3",
        "traffic.input_tokens=8",
        "load.concurrency=8",
        "load.requests=8",
        "targets.tpot.p95=9s",
        "targets.ttft.p95=9s",
    )
    flags = [word for each in sets for word in ("--set", each)]
    found = lab.result("tune", tiny, "--config", "poor.yaml", "--knob", "max_num_seqs=1,8", *flags)
    assert found["changes"] == {"max_num_seqs": 8}
    server = serve("--config", lab.folder / found["config"], key="secret")
    assert server.request("/server_info").json["settings"]["max_num_seqs"] == 8
    assert "secret" not in (lab.folder / "tuning/state.json").read_text() + json.dumps(found["steps"])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--command 'x {a}' --knob a=1,2", "needs {port}"),
        ("--command 'x {port} {a}'", "give --knob a="),
        ("--command 'x {port}' --knob a=1,2", "no placeholder"),
        ("--command 'x {port} {a}' --knob a=1", "nothing to try"),
        ("--command 'no-such-engine {port} {a}' --knob a=1,2", "Cannot run no-such-engine"),
        ("m --knob max_num_seq=1,2", "Did you mean max_num_seqs"),
        ("m --knob quantization=int3", "--knob quantization"),
        ("", "Give a MODEL"),
        ("m --workload bare.yaml", "needs a latency target"),
        ("m --output .", "would be replaced"),
    ],
)
def test_bad_input_is_refused(lab, flags, words):
    lab.write("bare.yaml", "load: {concurrency: 1}")
    lab.write("config.yaml", "mine")
    assert words in lab.run("tune", *shlex.split(flags), status=1)


def trial(goodput, lateness=0, errors=0):
    return Trial("search", {}, "", goodput=goodput, lateness=[lateness] * len(goodput), error_rate=[errors])


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        (trial([10, 10.1, 9.9]), trial([11, 11.1, 10.9]), None),
        (trial([8, 12, 10]), trial([9, 13, 11]), "no gain beyond noise"),
        (trial([10, 10, 10]), trial([10.1] * 3), "no gain beyond noise"),
        (trial([10, 10.1, 9.9]), trial([5]), "worse"),
        (trial([0, 0, 0], lateness=3), trial([0, 0, 0], lateness=1), None),
        (trial([10, 10.1, 9.9]), trial([20, 20, 20], errors=0.2), "20.0% of requests failed"),
    ],
)
def test_only_gains_beyond_noise_count(before, after, reason):
    assert objection(before, after, 0.01) == reason


def test_a_ladder_jumps_to_the_default_and_a_users_values_are_all_tried():
    assert Knob("max_num_seqs", (4, 8, 64, 256), is_ladder=True, default=64).moves(1, 1) == [64, 4]
    assert Knob("kv_cache_memory_bytes", (None,), is_ladder=True).moves(1000, 1) == [None]
    assert Knob("x", ("8", "2", "32", "16")).moves("8", 1) == ["16", "32"]
    assert Knob("max_running_requests", ()).concept == "max_num_seqs"


class Scripted:
    """Trials whose goodput is 10, times what `gains` gives for a setting on its first start and on later ones."""

    seconds_left = 1e9

    def __init__(self, gains):
        self.gains, self.trials = gains, []

    def known(self, *_):
        return None

    def run(self, role, config, best=None, examines=None, bout=""):
        earlier = sum(each.config == config for each in self.trials)
        level = 10 * self.gains[config["x"]][bool(earlier)] * (1 + 0.004 * (-1) ** earlier)
        found = trial([level - 0.5, level, level + 0.5])
        found.role, found.config, found.good_share, found.targets_met = role, config, [0.5], [True]
        self.trials.append(found)
        return found


@pytest.mark.parametrize(("later", "pairs", "kept"), [(1.025, 5, "b"), (1.0, 2, "a")])
def test_a_close_call_is_settled_over_fresh_starts(monkeypatch, tmp_path, later, pairs, kept):
    engine = SimpleNamespace(start={"x": "a"}, knobs=[knob := Knob("x", ("a", "b", "c"), is_exact=True)])
    moves = iter([Move(knob, "b", None), Move(knob, "c", None)])
    monkeypatch.setattr(Tuner, "_moves", lambda *_: moves)
    monkeypatch.setattr(Tuner, "_confirm", lambda *_: None)
    trials = Scripted({"a": (1, 1), "b": (1.025, later), "c": (0.99, 2)})
    tuner = Tuner(engine, load_workload("chat", {}), trials, tmp_path, lambda _: None)
    tuner.run()
    assert tuner.config == {"x": kept}
    assert [each.config["x"] for each in trials.trials if each.role == "rematch"] == ["a", "b"] * pairs
    assert f"over {pairs} pairs of starts" in tuner.outcome.steps[-1].result


@pytest.mark.parametrize(
    "config", ["", "quantization: none", "quantization: fp8\nkv-cache-dtype: fp8", "speculate: ngram"]
)
def test_every_default_knob_can_move_from_where_a_config_leaves_it(lab, config):
    settings = TuneSettings(config=lab.write("config.yaml", config))
    engine = TokenmillEngine("org/model", settings, load_workload("default"))
    moves = {
        knob.name: [*knob.moves(engine.start[knob.name], 1), *knob.moves(engine.start[knob.name], -1)]
        for knob in engine.knobs
    }
    assert moves["quantization"] == (["int8"] if "none" in config else ["int4"])


@pytest.mark.parametrize(
    ("config", "more", "less"),
    [
        ("", [], ["off"]),
        ("speculate: off", ["auto"], []),
        ("speculate: ngram", ["suffix"], ["off"]),
        ("speculate: org/drafter", [], ["suffix"]),
        ("backend: torch", ["suffix"], []),
    ],
)
def test_it_tries_the_next_kind_of_drafts_each_way(lab, config, more, less):
    engine = TokenmillEngine("org/model", TuneSettings(config=lab.write("c.yaml", config)), load_workload("default"))
    [knob] = [knob for knob in engine.knobs if knob.name == "speculate"]
    assert [knob.moves(engine.start["speculate"], direction) for direction in (1, -1)] == [more, less]


def test_it_runs_with_no_knob_and_no_tunable_setting_given(lab, tiny):
    lab.write("config.yaml", "simulate: true\nsimulate-step-ms: 10\nmax-num-seqs: 4")
    lab.write("suite.yaml", SUITE)
    flags = "--config", "config.yaml", "--workload", lab.write("w.yaml", WORKLOAD.replace("60s", "1ms")), "--repeats", 2
    with lab.start("tune", tiny, *flags, "--budget", 40) as process:
        said = "".join(process.communicate())
    assert (process.returncode in (3, 4), "the baseline" in said, "Traceback" in said) == (True, True, False), said
