import asyncio

import pytest
from support import records
from support.endpoints import refusal, rows, tokens, words_of

from tokenmill.lab.bench.sweep import FINE, ROUGH, search
from tokenmill.lab.runs.run import load_run


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("limit", [1, 2.5, 7, 8, 100, 4000])
def test_a_search_ends_just_below_the_limit(limit, whole):
    tried = []

    async def attempt(load):
        tried.append(load)
        return load <= limit, False

    assert limit / 1.06 - whole < asyncio.run(search(attempt, 4, FINE, whole, 0.5)) <= limit
    assert len(tried) == len(set(tried)) <= 18


@pytest.mark.parametrize("whole", [False, True])
def test_a_search_gives_up_if_nothing_holds(whole):
    async def attempt(load):
        assert load >= 0.5
        return False, False

    assert asyncio.run(search(attempt, 4, ROUGH, whole, 0.5)) == 0


def swept(lab, brackets, limited=False):
    body = []
    for repeat, (good, bad) in enumerate([(50, 60), *brackets]):
        body += records.stage(records.requests(50, rate=good), repeat, rate=good)
        body += records.stage(records.requests(500, rate=bad), repeat, limited, rate=bad)
    return load_run(records.record(lab.folder / "run.jsonl", body, "sweep")).capacity


def test_the_interval_covers_the_repeats_and_the_step(lab):
    found = swept(lab, [(9, 9.5), (10, 10.5), (11, 11.5)])
    # Student's t for two degrees of freedom is 4.303, and 200 requests could hide an overload of 5.3%.
    assert (found.value, found.low, found.high) == pytest.approx((10, (10 - 2.484) / 1.053, 10.5 + 2.484), abs=0.001)


def test_a_limit_of_the_client_is_not_called_capacity(lab):
    found = swept(lab, [(10, 20), (10, 20)], limited=True)
    assert (found.value, found.at_least, found.high) == (10, True, None)


def test_capacity_is_never_more_than_was_offered(lab):
    # Five conversations a second of four turns, whose later turns come after the last has begun.
    made = [records.request(n / 5 + 10 * turn, turn=turn) for n in range(21) for turn in range(4)]
    run = load_run(records.record(lab.folder / "run.jsonl", records.stage(made, rate=20), "sweep"))
    assert run.capacity.value == 5
    assert "Only 5 of the 20 requests/s asked for were offered" in run.warnings[0]


def test_a_growing_queue_does_not_hold_even_within_its_targets(lab):
    growing = [records.request(n / 100, 20 + 2 * n) for n in range(80)]
    run = load_run(records.record(lab.folder / "run.jsonl", records.stage(growing), "sweep"))
    assert (run.stages[0].targets_met, run.stages[0].falling_behind, run.capacity.value) == (True, True, 0)


def test_a_sweep_finds_the_users_that_a_server_can_hold(lab, mock):
    endpoint = mock()
    endpoint.answer = lambda body, _: refusal(503, "full") if endpoint.open > 5 else tokens(body, 0.15)
    flags = "--sweep --concurrency 2 --requests 16 --repeats 2 --output-tokens 1 --set targets.ttft.p95=1min"
    result = lab.bench(endpoint, flags)
    assert (result["capacity"]["value"], result["capacity"]["unit"]) == (5, "users")
    assert set(result["at_capacity"]) == set(result["stages"][0])
    assert result["succeeded"] + result["failed"] == len(rows(result)) - 4
    assert len({tuple(words_of(each.body)[:8]) for each in endpoint.seen}) == len(endpoint.seen)


def test_a_sweep_of_a_broken_server_says_why(lab, mock):
    result = lab.bench(mock(lambda *_: refusal(500, "boom")), "--sweep", status=3)
    assert result["capacity"] is None
    assert "even single requests fail: boom" in result["printed"]
