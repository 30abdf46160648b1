import numpy as np
import pytest
from support.attention import self_attention
from support.instruction_sets import INSTRUCTION_SETS
from support.programs import linear, run_forward

from tokenmill.backends.cpu import CpuBackend, load_kernels
from tokenmill.backends.ops import AttentionLayer
from tokenmill.backends.step import Chunk, Sampling
from tokenmill.models.rope import Rope
from tokenmill.sizing.limits import Limits

CONTEXT = 131_072


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
# The last case has too many spans to hold apart, and must be split by tokens.
@pytest.mark.parametrize(("tokens", "heads"), [(1, 4), (16, 4), (100, 4), (100, 32)])
def test_one_long_sequence_with_one_kv_head_has_work_for_64_threads(isa, tokens, heads):
    rng = np.random.default_rng(0)
    table = rng.standard_normal((8, 16 * (heads + 2)), np.float32)
    weights = rng.standard_normal((2048, 16 * heads), np.float32)

    def run(threads):
        backend = CpuBackend("int4", threads, isa)
        embedding, output = backend.matrix(linear([table])), backend.matrix(linear([weights]), "output")

        layer = AttentionLayer(cache_index=0, num_heads=heads, num_kv_heads=1, head_size=16, scale=0.25, window=300)

        def forward(ops):
            x = self_attention(ops, ops.embed(embedding), Rope(np.ones(8, np.float32), 1), layer)
            return ops.select_logit_rows(ops.linear(x, output))

        program = backend.compile(forward, Limits(CONTEXT, 1, 100, 1, CONTEXT // 16))
        names, blocks = [name for name, _ in program.start_timing()], list(range(CONTEXT // 16))
        program.run([Chunk(0, [1, 2] * (CONTEXT // 2), CONTEXT, CONTEXT - tokens, CONTEXT, 1, blocks, Sampling())])
        return dict(zip(names, program.timings()[:, -1], strict=True)), program.logits()

    (items, logits), (_, alone) = run(64), run(1)
    assert min(items["attention"], items["output matmul"]) >= 64
    assert np.array_equal(logits, alone)


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("quantization", ["int4", "int8", "none"])
def test_every_way_of_reading_weights_gives_the_same_bits(isa, quantization):
    rng = np.random.default_rng(0)
    backend, norm = CpuBackend(quantization, 2, isa), np.ones(96)
    table, down = (backend.matrix(linear([rng.standard_normal(size, np.float32)])) for size in ((8, 96), (1001, 700)))
    gate_up, norm = (
        backend.gated_matrix(linear(rng.standard_normal((2, 700, 96), np.float32))),
        backend.norm(norm, 1e-6),
    )

    def forward(ops):
        return ops.select_logit_rows(
            ops.linear(ops.linear(ops.add_norm(ops.embed(table), ops.zeros(96), norm), gate_up), down)
        )

    together = run_forward(backend, forward, list(range(8)))
    for count in range(1, 7):
        assert np.array_equal(run_forward(backend, forward, list(range(count))), together[:count])


def test_a_large_step_reads_the_best_way_and_not_one_on_trial():
    backend = CpuBackend("int8", 1, INSTRUCTION_SETS[0])
    table = backend.matrix(linear([np.ones((8, 32), np.float32)]))
    limits = Limits(16, 1, 16, 1, 1)
    program = backend.compile(lambda ops: ops.select_logit_rows(ops.embed(table)), limits)

    def way(count):
        program.run([Chunk(0, [1] * count, count, 0, count, 1, [0], Sampling(temperature=0))])
        return program._native.reading

    # After one step of one token, no other way has been timed, and one waits for its turn.
    assert way(1) == way(16) != way(1)


def test_the_faster_way_of_reading_wins_and_is_followed_when_it_changes():
    trial = load_kernels("portable").ReadingTrial()
    for faster in ("streams", "ahead", "near", "streams"):
        used = []
        for _ in range(3000):
            used.append(trial.next().name)
            trial.record(1 if used[-1] == faster else 1.2)
        # Each of the two slower ways may take a step in a hundred.
        assert used[-1000:].count(faster) > 980


def test_a_way_of_reading_that_is_several_times_slower_costs_little_from_the_start():
    costs = {"ahead": 1, "near": 1, "streams": 3}
    trial, paid = load_kernels("portable").ReadingTrial(), []
    for _ in range(4000):
        paid.append(costs[trial.next().name])
        trial.record(paid[-1])
    assert np.mean(paid[:200]) <= 1.01
    # Once it is known, it loses one step in 800.
    assert np.mean(paid[800:]) <= 1.0025
    assert 3 in paid[2000:]


@pytest.mark.parametrize("faster", ["ahead", "near"])
def test_a_small_lead_in_reading_is_found_through_larger_noise(faster):
    costs = {"ahead": 1.04, "near": 1.04, "streams": 1.4, faster: 1}
    for seed in range(20):
        trial, paid = load_kernels("portable").ReadingTrial(), []
        for noise in np.random.default_rng(seed).lognormal(0, 0.08, 6000):
            paid.append(costs[trial.next().name])
            trial.record(paid[-1] * noise)
        assert np.mean(paid[1000:]) < 1.01
