"""Latency targets, fair shares and draft lengths, on a fake clock."""

import itertools

import pytest
from support.fake_engine import FakeEngine, percentile


def time_alone(tokens):
    engine = FakeEngine()
    request = engine.send(tokens, 1)
    engine.run()
    return request.first_token


def long_prompt_among_streams(engine, meanwhile=lambda: None):
    streams = [engine.send(100, 2000) for _ in range(4)]
    engine.run(2)
    meanwhile()
    prompt = engine.send(4000, 1)
    engine.run(until=lambda: prompt.finished)
    during = [b - a for stream in streams for a, b in itertools.pairwise(stream.times) if b > prompt.arrived]
    return prompt, during


@pytest.mark.parametrize("target", [0.08, 0.15, 0.4])
@pytest.mark.parametrize("seed", range(3))
def test_one_long_prompt_does_not_freeze_other_users(target, seed):
    prompt, gaps = long_prompt_among_streams(FakeEngine(gap=target, seed=seed))
    assert percentile(gaps, 0.99) <= 1.25 * target
    assert percentile(gaps, 0.5) >= 0.75 * target
    assert prompt.first_token <= 2 * time_alone(4000)


@pytest.mark.parametrize("slowdown", [0.5, 1.8])
def test_steps_follow_a_machine_whose_speed_changes(slowdown):
    engine = FakeEngine(gap=0.15)
    _, gaps = long_prompt_among_streams(engine, lambda: setattr(engine, "slowdown", slowdown))
    assert percentile(gaps, 0.9) <= 1.25 * 0.15
    assert percentile(gaps, 0.5) >= 0.7 * 0.15


def test_with_no_target_streams_keep_moving_and_a_lone_prompt_takes_whole_steps():
    _, gaps = long_prompt_among_streams(FakeEngine())
    assert max(gaps) < 0.35
    for engine in (FakeEngine(), FakeEngine(gap=0.05)):
        engine.send(2048, 1)
        engine.run()
        assert [work.tokens for work in engine.steps] == [512] * 4


def test_a_target_that_no_step_can_meet_is_reported_and_starves_no_one(caplog):
    engine = FakeEngine(gap=0.001)
    requests = [engine.send(200, 20) for _ in range(5)]
    engine.run()
    assert all(request.finished for request in requests)
    assert "--target-itl-ms is 1, but one token takes 1" in caplog.text


def test_no_more_streams_start_than_can_keep_their_gap():
    engine = FakeEngine(gap=0.06)
    requests = [engine.send(8, 200) for _ in range(64)]
    engine.run()
    assert percentile([gap for request in requests for gap in request.gaps], 0.99) <= 1.25 * 0.06
    assert 15 < max(work.logit_rows for work in engine.steps) < 32


def offered(rate, seconds=200, **targets):
    engine, requests, at = FakeEngine(**targets), [], 0
    while (at := at + engine.random.expovariate(rate)) < seconds:
        requests.append(engine.send(engine.random.randint(64, 192), 48, at))
    engine.run()
    good = [r for r in requests if r.finished and r.first_token <= 1.5 and sum(r.gaps) / len(r.gaps) <= 0.15]
    return len(good) / seconds, requests


def test_goodput_holds_under_overload_because_the_excess_is_shed_at_once():
    goodput = {rate: offered(rate, gap=0.15, first_token=1.5) for rate in (1, 2, 3, 6, 12)}
    peak = max(good for good, _ in goodput.values())
    assert min(goodput[6][0], goodput[12][0]) >= 0.85 * peak
    assert offered(6, gap=0.15)[0] < 0.2 * peak
    assert sum(request.shed_at is not None for request in goodput[1][1]) <= 2
    shed = [request for request in goodput[6][1] if request.shed_at]
    assert percentile([request.shed_at - request.arrived for request in shed], 0.9) < 0.4
    assert all(not request.times for request in shed)


def test_a_prompt_too_long_for_the_target_is_served_behind_those_that_can_meet_it():
    engine = FakeEngine(gap=0.15, first_token=1.5)
    long, second = engine.send(4000, 1), engine.send(4000, 1, at=0.5)
    clients = [engine.loop(128, 8) for _ in range(12)]
    engine.run(200, until=lambda: long.finished)
    served = [request for client in clients for request in client if request.finished]
    assert long.finished
    assert second.retry_after > 5
    assert len(served) > 50
    assert percentile([request.first_token for request in served], 0.9) <= 1.5


def test_agents_who_arrive_together_with_one_long_prefix_are_not_shed():
    engine = FakeEngine(first_token=1)
    agents = [engine.send([*range(3000), *[5000 + n] * 40], 4, caller=("", str(n))) for n in range(8)]
    engine.run()
    assert all(agent.finished for agent in agents)


@pytest.mark.parametrize("targets", [{}, {"gap": 0.15}, {"gap": 0.15, "first_token": 2}], ids=str)
@pytest.mark.parametrize("flooder", [lambda n: ("key", "other"), lambda n: ("other", str(n))], ids=["user", "tenant"])
@pytest.mark.parametrize("slowdown", [1, 0.55])
def test_a_flood_hardly_delays_a_light_caller(targets, flooder, slowdown):
    def p95(clients):
        engine = FakeEngine(**targets)
        engine.slowdown = slowdown
        others = [engine.loop(128, 96, caller=flooder(n)) for n in range(clients)]
        engine.run(20)
        light = engine.loop(128, 16, pause=slowdown, caller=("key", "light"))
        engine.run(150 * slowdown)
        assert all(request.shed_at is None for request in light)
        assert sum(request.finished for client in others for request in client) > 40
        return percentile([request.first_token for request in light if request.times], 0.95)

    assert p95(200) <= 2 * p95(1)


def test_callers_share_by_tokens_and_not_by_requests():
    engine = FakeEngine()
    sizes = {"few and large": (1500, 4), "many and small": (100, 60)}
    sent = {name: [engine.loop(size, 4, caller=(name, "")) for _ in range(n)] for name, (size, n) in sizes.items()}
    engine.run(300)
    large, small = (sizes[name][0] * sum(r.finished for client in sent[name] for r in client) for name in sizes)
    assert large / small == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("gap", [None, 0.1])
def test_batch_work_takes_only_what_is_left(gap):
    def run(batch_clients):
        engine = FakeEngine(gap=gap)
        batch = [engine.loop(500, 100, batch=True) for _ in range(batch_clients)]
        user = engine.loop(128, 64, pause=5)
        engine.run(300)
        done = [request for request in user if request.finished]
        gaps = [gap for request in done for gap in request.gaps]
        batch_done = sum(request.finished for client in batch for request in client)
        return percentile([r.first_token for r in done], 0.95), percentile(gaps, 0.95), batch_done

    (first_alone, gap_alone, _), (first, beside, batch_done) = run(0), run(100)
    assert first <= first_alone + 0.45
    assert beside <= 1.25 * (gap or 1.1 * gap_alone)
    assert batch_done > 80


def drafting(users, says, ngram=True):
    engine = FakeEngine(ngram=ngram, says=says)
    requests = [engine.send([*range(user, user + 200)], 300) for user in range(users)]
    engine.run()
    return engine.now - requests[0].times[0], sum(request.drafted for request in requests) / users


def copies(sequence, position):
    return sequence + position % 200


def test_drafts_follow_acceptance():
    def often_wrong(sequence, position):
        return hash((position, 1)) % 5

    assert drafting(1, copies)[0] < drafting(1, copies, ngram=False)[0] / 3
    assert drafting(1, often_wrong)[0] < drafting(1, often_wrong, ngram=False)[0] / 0.97
    assert drafting(1, lambda _, position: 1000 + position)[1] == 0


def test_drafts_fall_to_zero_under_load():
    def drafts_a_stream(users):
        engine = FakeEngine(ngram=True, says=copies)
        for user in range(users):
            engine.send([*range(user, user + 200)], 600)
        engine.run()
        full = [drafted for sequences, drafted in engine.drafts if sequences == users]
        return sum(full) / len(full) / users

    alone, few, many = map(drafts_a_stream, (1, 4, 48))
    assert alone > few > 1
    assert many < 0.05


def test_the_retries_of_a_burst_are_spread_out_for_its_own_caller_only():
    engine = FakeEngine(first_token=1)
    burst = [engine.send(128, 1) for _ in range(100)]
    others = [engine.send(128, 1, caller=("other", "")) for _ in range(10)]
    engine.run()
    waits = [request.retry_after for request in burst if request.shed_at]
    assert waits == sorted(waits)
    assert waits[0] < 2 < 15 < waits[-1]
    assert max(request.retry_after or 0 for request in others) < 4


@pytest.mark.parametrize("tokens", [600, 1200])
def test_one_callers_late_prompts_do_not_lock_another_out(tokens):
    engine = FakeEngine(gap=0.15, first_token=1.5)
    heavy = [engine.loop(1200, 8, caller=("heavy", "")) for _ in range(40)]
    engine.run(10)
    light = engine.loop(tokens, 8, pause=8, caller=("light", ""))
    engine.run(200)
    assert sum(request.finished for request in light) >= 0.85 * len(light) > 10
    assert sum(request.finished for client in heavy for request in client) > 30


def test_a_batch_prompt_that_advances_slowly_stays_batch_work():
    engine = FakeEngine()
    stream = engine.send(10, 7000)
    engine.send(8000, 1, at=1, batch=True)
    engine.run(90)
    assert max(stream.gaps) < 0.05
