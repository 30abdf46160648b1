"""A chunk never ends inside a bidirectional image, and such an image never keeps a request from finishing."""

import random

import pytest
from support.scheduling import Bench

from tokenmill.kv.layout import CacheConfig, FullGroup, WindowGroup
from tokenmill.scheduler.delta import Tile
from tokenmill.scheduler.targets import LatencyTargets
from tokenmill.sizing.cost import StepCost


def image(start, count, is_bidirectional=True):
    return Tile(start, b"", bytes(4 * count), count, is_bidirectional=is_bidirectional)


def ends(bench):
    found = []
    while bench.live:
        found += [chunk.end for chunk in bench.step()]
    return found


@pytest.mark.parametrize(("is_bidirectional", "expected"), [(True, [10, 50, 90, 100]), (False, [40, 80, 100])])
def test_a_chunk_stops_before_an_image_that_it_cannot_hold(is_bidirectional, expected):
    bench = Bench(step_tokens=40)
    bench.add(range(100), tiles=[image(10, 40, is_bidirectional), image(55, 30, is_bidirectional)])
    assert ends(bench) == expected


def test_an_image_waits_for_steps_to_grow_back_after_one_ran_out_of_memory():
    bench = Bench(step_tokens=40)
    bench.add(range(50), tiles=[image(0, 40)])
    scheduler = bench.scheduler
    scheduler.roll_back(scheduler.schedule(0, bench.cost))
    steps = [scheduler.schedule(0, bench.cost).chunks for _ in range(4)]
    assert not steps[0]
    assert [chunk.end for chunks in steps for chunk in chunks] == [40, 50]


@pytest.mark.parametrize("seed", range(12))
def test_no_chunk_ends_inside_an_image(seed):
    """With steps whose time holds a few tokens, windows shorter than an image, shared prefixes and too few blocks."""
    rng = random.Random(seed)
    bench = Bench(
        blocks=rng.choice([24, 60]),
        step_tokens=48,
        cost=StepCost(token=rng.choice([0, 0.01])),
        targets=LatencyTargets(itl_seconds=0.1),
        cold=rng.choice([0, 40]),
        cache=CacheConfig((FullGroup(1), WindowGroup(1, 20))) if seed % 2 else None,
    )
    prompts = []
    for number in range(4):
        first = image(rng.randrange(20), rng.randint(2, 48))
        tiles = [first, image(first.start + first.count + rng.randint(1, 9), rng.randint(2, 48))]
        prompts.append(([number] * (tiles[1].start + tiles[1].count), tiles))

    tiles_by_id = {}
    for step in range(3000):
        if step < 60 and rng.random() < 0.3:
            tokens, tiles = rng.choice(prompts)
            request = bench.add(tokens + [9] * rng.randint(1, 20), rng.randint(1, 30), tiles=tiles)
            tiles_by_id[request.id] = tiles
        for chunk in bench.step():
            assert not any(tile.start < chunk.end < tile.start + tile.count for tile in tiles_by_id[chunk.request_id])
        if step >= 60 and not bench.live:
            break
    assert len(bench.finished) == len(tiles_by_id) > 0
