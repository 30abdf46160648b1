import itertools

import numpy as np
import pytest
from support import records
from support.endpoints import refusal
from support.records import answers, requests, stage

from tokenmill.lab.compare.differences import percentile_interval
from tokenmill.lab.compare.verdict import compare


@pytest.fixture
def saved(lab):
    numbers = itertools.count()
    return lambda body, *kind, **options: records.record(lab.folder / f"{next(numbers)}.jsonl", body, *kind, **options)


def moved(found):
    return {each.name: each for each in found.differences}


def test_two_runs_of_one_thing_show_no_change(saved):
    found = compare(saved(stage(requests(seed=1))), saved(stage(requests(seed=2))), None, 0.01)
    assert (found.verdict, found.warnings, found.changes) == ("pass", [], [])
    assert {each.verdict for each in found.differences} == {"no clear change"}


def test_a_regression_is_measured_and_fails_ci_when_it_matters(lab, saved):
    a, slower, too_slow = (saved(stage(requests(ttft, seed=ttft))) for ttft in (100, 130, 190))
    result = lab.result("compare", a, slower)
    median = next(each for each in result["differences"] if each["name"] == "first token p50")
    assert (result["verdict"], median["verdict"]) == ("pass", "worse")
    assert 20 < median["low"] < 30 < median["high"] < 40
    assert "first token p50" in lab.run("compare", a, slower, "--max-regression", "10%", status=3)
    assert "MISSED" in lab.run("compare", a, too_slow, status=3)
    lab.run("compare", a, too_slow, "--workload", lab.write("w.yaml", "targets: {ttft: {p95: 1s}}"))


def test_intervals_hold_when_neighbouring_requests_move_together():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(200):
        values = np.repeat(rng.normal(size=40), 10) + rng.normal(size=400) / 4
        low, high = percentile_interval([([value], 1) for value in values], 0.5)
        covered += low <= 0 <= high
    assert covered >= 175


def test_a_tail_with_too_few_requests_is_not_judged(saved):
    found = moved(compare(saved(stage(requests(count=30))), saved(stage(requests(150, count=30))), None, None))
    assert (found["first token p50"].verdict, found["first token p99"].verdict) == ("worse", "too few to tell")


def test_a_gain_from_refusing_is_called_out(saved):
    found = compare(saved(stage(requests(120))), saved(stage(requests(60, refuse_every=3))), None, None)
    assert (moved(found)["first token p50"].verdict, moved(found)["goodput"].verdict) == ("better", "worse")
    assert found.verdict == "fail"
    assert "B refused or failed 33.5% of its requests" in found.warnings[0]


def test_more_than_one_change_is_called_out(saved):
    a = saved(stage(requests()), server={"settings": {"threads": 2, "quantization": "int8"}})
    one = saved(stage(requests()), server={"settings": {"threads": 2, "quantization": "int4"}}, load={"requests": 9})
    two = saved(stage(requests()), server={"settings": {"threads": 4, "quantization": "int8"}}, load={"warmup": 3})
    other = saved(stage(requests()), server={"engine": "llama.cpp", "settings": {"slots": 4}})
    for b, settings in ((one, ["server.quantization"]), (other, ["engine"])):
        found = compare(a, b, None, None)
        assert ([change.setting for change in found.changes], found.warnings) == (settings, [])
    changed, apart = compare(a, two, None, None).warnings
    assert "More than one setting changed (server.threads, cache)" in changed
    assert "A is a cold run and B a warm one" in apart


@pytest.mark.parametrize(
    ("counts", "quality", "verdict"),
    [
        ((90, 10), {"min_score": "90%"}, "pass"),
        ((89, 11), {"min_score": "90%"}, "fail"),
        ((50, 0, 50), {"min_score": "90%"}, "undecided"),
        ((50, 11, 39), {"min_score": "90%"}, "fail"),
        ((93, 7), {"max_drop": "2%"}, "pass"),
        ((92, 8), {"max_drop": "2%"}, "fail"),
        ((93, 7), {}, "pass"),
        ((70, 30), {}, "fail"),
        ((2, 0, 98), {}, "undecided"),
        ((50, 0, 50), {"max_drop": "2%"}, "undecided"),
        ((0, 0, 100), {}, "undecided"),
    ],
)
def test_quality_is_held_to_its_bar(saved, counts, quality, verdict):
    a, b = saved(answers(95, 5), "eval"), saved(answers(*counts), "eval", quality=quality)
    assert compare(a, b, None, None).verdict == verdict


def test_sweeps_are_compared_by_capacity(lab, saved):
    def swept(rate):
        points = [
            (repeat, ttft, load * (1 + repeat / 100))
            for repeat in (1, 2, 3)
            for ttft, load in ((50, rate), (900, rate * 1.05))
        ]
        return saved(
            [row for n, ttft, load in points for row in stage(requests(ttft, 20, rate=load), n, rate=load)], "sweep"
        )

    assert [compare(swept(10), swept(rate), None, None).verdict for rate in (9.9, 7, 14)] == ["pass", "fail", "pass"]
    assert "Compare two of one kind" in lab.run("compare", swept(10), saved(stage(requests())), status=1)


def test_a_regression_that_cannot_be_judged_does_not_pass(saved):
    few, failed = saved(stage(requests(10, count=7))), saved(stage(requests(refuse_every=1)))
    for a in (few, failed):
        assert compare(a, saved(stage(requests(100, count=7))), None, 0.1).verdict == "undecided"


def test_another_engine_does_not_hide_another_model_or_price(saved):
    other = saved(stage(requests()), server={"engine": "vllm", "model": "huge"}, prices={"hour": 1})
    changed, priced = compare(saved(stage(requests())), other, None, None).warnings
    assert ("(engine, model)" in changed, "different prices" in priced) == (True, True)


def test_a_baseline_that_was_moved_is_not_mistaken_for_the_run_in_its_place(lab, mock):
    flags = "--requests 4 --record ci/run.jsonl --json ci/out.json"
    lab.run("bench", mock().url, *flags.split())
    (lab.folder / "ci").rename(lab.folder / "baseline")
    lab.run("bench", mock(lambda *_: refusal(503, "busy")).url, *flags.split(), status=3)
    found = moved(compare(lab.folder / "baseline/out.json", lab.folder / "ci/out.json", None, None))["error rate"]
    assert (found.a, found.b) == (0, 1)
    assert "no earlier result" in lab.run(
        "compare", "baseline/out.json", "ci/out.json", "--json", "ci/out.json", status=1
    )
    assert "no earlier result" in lab.run(
        "compare", "baseline/out.json", "ci/out.json", "--json", "ci/run.jsonl", status=1
    )
    (lab.folder / "baseline/run.jsonl").unlink()
    assert "was replaced" in lab.run("compare", "baseline/out.json", "ci/out.json", status=1)
