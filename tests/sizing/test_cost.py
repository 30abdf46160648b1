import random

import pytest

from tokenmill.sizing.cost import StepCost, Work
from tokenmill.sizing.cost_fit import CostFit

TRUTH = StepCost(0.01, 0.0003, 0.001, 0.0002, 1e-6, 5e-7)


def work_of(*chunks):
    work = Work()
    for chunk in chunks:
        work.add(*chunk)
    return work


def random_work(rng):
    streams = [(at, at + 1, 1) for at in rng.sample(range(3000), rng.randint(1, 30))]
    start = rng.randrange(4000)
    return work_of(*streams, *[(start, start + rng.randint(1, 300), 0)] * rng.randrange(2))


def trained(rng):
    fit = CostFit([(work_of((0, 1, 1)), 0.1)])
    for _ in range(300):
        work = random_work(rng)
        fit.observe(work, TRUTH.step(work) * rng.uniform(0.95, 1.05))
    return fit


def assert_predicts(fit, rng, within):
    for work in (random_work(rng) for _ in range(50)):
        assert fit.cost.step(work) == pytest.approx(TRUTH.step(work), rel=within)


def test_the_fit_finds_the_costs_from_a_poor_start():
    rng = random.Random(0)
    assert_predicts(trained(rng), rng, 0.1)


def test_neither_a_long_quiet_spell_nor_one_stall_wipes_out_what_was_learned():
    rng = random.Random(1)
    fit, lone = trained(rng), work_of((100, 101, 1))
    for _ in range(5000):
        fit.observe(lone, TRUTH.step(lone))
    fit.observe(lone, 30)
    assert_predicts(fit, rng, 0.25)


def test_the_affordable_tokens_are_the_most_that_fit():
    rng = random.Random(2)
    for _ in range(200):
        work, start, seconds = random_work(rng), rng.randrange(4000), rng.uniform(0, 0.3)
        count = TRUTH.affordable(work, start, start + 512, start + 511, seconds)
        assert count == 0 or TRUTH.chunk(work, start, start + count, 0) <= seconds
        assert TRUTH.chunk(work, start, start + count + 1, 0) > seconds
        before, added = TRUTH.step(work), TRUTH.chunk(work, start, start + 9, 2)
        work.add(start, start + 9, 2)
        assert TRUTH.step(work) == pytest.approx(before + added)
