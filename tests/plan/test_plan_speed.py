import sys
from pathlib import Path

import numpy as np
import pytest
from support.plans import DATA, LARGE, SMALL, needs_data
from support.plans import plan as plan_of

from tokenmill import SettingsError
from tokenmill.lab.plan import machine, roofline, simulated_engine

FOUR = {"gpu": "h100", "tensor_parallel_size": 4}


@needs_data
def test_models_left_out_of_the_fit_are_predicted_as_well_as_plans_say(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(Path(__file__).parents[2] / "benchmarks"), *sys.path])
    import gpu_fit

    rows = gpu_fit.read_rows(DATA / "measured" / "gpu_serving.csv", DATA / "configs")
    errors = gpu_fit.left_out(rows)
    assert len(rows) == 800
    for model in gpu_fit.MODELS:
        assert np.median(errors[[row.model == model for row in rows], 0]) <= 0.2
    assert np.median(errors, axis=0) == pytest.approx([roofline.TPOT_ERROR, roofline.TTFT_ERROR], abs=0.015)
    assert gpu_fit.fit(rows) == pytest.approx(roofline.FITTED, rel=0.05)


def test_no_token_is_faster_than_reading_the_weights(plan):
    found = plan(LARGE, users=1, gpu="h200", quantization="fp8")
    floor = 1000 * found.decode_step_bytes[1] / 4800e9
    assert floor < found.tpot_ms < 2 * floor
    assert found.prediction.tpot_error == roofline.TPOT_ERROR


def test_a_slow_link_makes_tensor_parallel_prefill_slow(plan, tmp_path):
    (tmp_path / "gpus.yaml").write_text("gpus: {H100: {link-gb-per-s: 32}}")
    fast, slow = (plan(LARGE, tokens=(8000, 10), **FOUR, **more) for more in ({}, {"hardware": tmp_path / "gpus.yaml"}))
    assert slow.ttft_ms > 2 * fast.ttft_ms


@pytest.mark.parametrize("users", [1, 24, 400])
@pytest.mark.parametrize("layout", [{}, {"prefill_decode": "1:2"}, {"pipeline_parallel_size": 2}, {"replicas": 3}])
def test_the_scheduler_and_the_formula_agree_on_steady_traffic(plan, layout, users):
    formula, simulated = (
        plan(LARGE, tokens=(2000, 100), users=users, **FOUR, **layout, **more) for more in ({}, {"workload": "default"})
    )
    assert (formula.prediction.method, simulated.prediction.method) == ("formula", "simulation")
    assert simulated.tpot_ms == pytest.approx(formula.tpot_ms, rel=0.1)
    assert simulated.requests_per_s == pytest.approx(formula.requests_per_s, rel=0.1)


@pytest.mark.parametrize("kv", ["40GiB", "300MiB"])
def test_taking_steps_in_strides_changes_little(plan, monkeypatch, kv):
    flags = {"workload": "chat", "kv_cache_memory_bytes": kv, "users": 12, **FOUR}
    quick = plan(LARGE, **flags)
    monkeypatch.setattr(simulated_engine, "_LONGEST_STRIDE", 1)
    exact = plan(LARGE, **flags)
    assert quick.percentiles["e2e_ms"].mean == pytest.approx(exact.percentiles["e2e_ms"].mean, rel=0.05)
    assert any("preempted" in note for note in quick.notes) == (kv == "300MiB")


def test_the_cache_is_simulated_and_a_small_one_forgets(plan):
    roomy, small = (plan(LARGE, workload="agents", kv_cache_memory_bytes=size, **FOUR) for size in ("30GiB", "600MiB"))
    assert roomy.cache_hit_share == pytest.approx(roomy.traffic.reusable_share, abs=0.03)
    assert small.cache_hit_share < roomy.cache_hit_share - 0.05


def test_a_split_keeps_prompts_from_stalling_streams(plan):
    load = {"tokens": (6000, 200), "users": 32, "workload": "default", **FOUR}
    assert 1.5 * plan(LARGE, prefill_decode="1:1", **load).tpot_ms < plan(LARGE, replicas=2, **load).tpot_ms


def test_capacity_is_where_the_targets_break(plan):
    flags = {"workload": "default", "tokens": (2000, 50), **FOUR}
    capacity = plan(LARGE, sweep=True, **flags).capacity
    below, above = (plan(LARGE, f"load.rate={share * capacity.requests_per_s}", **flags) for share in (0.7, 1.6))
    assert (capacity.method, below.targets_met, above.targets_met) == ("simulation", True, False)
    assert above.goodput_per_s < capacity.requests_per_s < below.capacity.requests_per_s


def test_budgets_divide_the_targets(plan):
    found = plan(LARGE, "targets.e2e.p95=5s", workload="default", network_ms=80, **FOUR)
    budgets = {each.phase: each for each in found.budgets}
    first = [budgets[name] for name in ("network", "queue", "prefill")]
    assert (budgets["network"].budget_ms, budgets["decode"].budget_ms) == (80, 3000)
    assert sum(each.budget_ms for each in first) == pytest.approx(2000)
    assert sum(each.predicted_ms for each in first) == pytest.approx(found.percentiles["ttft_ms"].p95, rel=0.05)


def test_requests_beyond_the_context_count_as_failed(plan):
    found = plan(LARGE, tokens=("100-1000", 10), max_model_len=800, **FOUR)
    assert found.targets[-1].value == pytest.approx(0.23, abs=0.08)
    assert not found.targets_met


@needs_data
@pytest.mark.parametrize("trace", ["azure_2023_conv.csv", "weka_trace_0291.json"])
def test_a_trace_is_replayed(plan, trace):
    found = plan(SMALL, f"trace={DATA / 'traces' / trace}", "load.length_scale=0.1", gpu="h100")
    assert found.percentiles["ttft_ms"].count > 20
    assert found.traffic.requests_per_s or found.traffic.users


def test_this_machine_is_timed_once(tiny, monkeypatch):
    first = plan_of(tiny, gpu="cpu")
    monkeypatch.setattr(machine, "_measure", lambda *_: machine.StepCost(fixed=1))
    assert plan_of(tiny, gpu="cpu").tpot_ms == first.tpot_ms < 1000
    assert plan_of(tiny, gpu="cpu", remeasure=True).tpot_ms > 1000
    assert list(first.commands) == ["tokenmill"]


@pytest.mark.parametrize("method", [{}, {"workload": "default"}], ids=["formula", "simulation"])
def test_drafts_speed_up_one_user_and_not_many(plan, monkeypatch, method):
    monkeypatch.setattr(machine, "step_cost", lambda *_: machine.StepCost(fixed=0.1, token=0.01))
    config = SMALL | {"num_hidden_layers": 1}

    def speed_up(users, **drafts):
        flags = {"tokens": (4, 50), "users": users, "gpu": "cpu", **method}
        return plan(config, **flags).tpot_ms / plan(config, **flags, **drafts).tpot_ms

    # Two drafts pay: 1 + 1/2 + 1/4 tokens come in 130 ms, where one took 110.
    assert speed_up(1, draft_acceptance=0.5) == pytest.approx(1.75 * 110 / 130, rel=0.01)
    assert 1 < speed_up(1, draft_acceptance=0.5, draft_cost=0.2) < 1.2
    assert speed_up(1, draft_acceptance=0) == 1
    # A simulated run ends with few users.
    assert speed_up(32, draft_acceptance=0.5) == pytest.approx(1, abs=0.01)
    with pytest.raises(SettingsError, match="--draft-cost needs --draft-acceptance"):
        speed_up(1, draft_cost=0.1)
    with pytest.raises(SettingsError, match="--draft-acceptance applies only to --gpu cpu"):
        plan(config, gpu="h100", draft_acceptance=0.5)


def test_a_hybrid_is_timed_on_a_slice_with_each_kind_of_layer(plan, monkeypatch):
    monkeypatch.setattr(machine, "_SLICE_BYTES", 1)
    monkeypatch.setattr(machine, "_SECONDS", 0)
    config = SMALL | {"model_type": "lfm2", "full_attn_idxs": [2, 5], "hidden_size": 64, "intermediate_size": 64}
    config |= {"num_attention_heads": 4, "head_dim": 16}
    found = plan(config, gpu="cpu", remeasure=True)
    assert found.kv_bytes_per_token == 2 * 2 * 4 * 16 * 2
    assert found.tpot_ms > 0


def test_one_users_throughput_follows_from_its_latency(plan):
    found = plan(LARGE, tokens=(100, 5), users=1, network_ms=500, **FOUR)
    assert found.requests_per_s == pytest.approx(1000 / (found.ttft_ms + 4 * found.tpot_ms))


@pytest.mark.parametrize("excess", [1.1, 4, 10_000])
def test_a_rate_beyond_what_can_be_served_is_never_met(plan, excess):
    flags = {"workload": "batch", "gpu": "l4"}
    most = plan(SMALL, **flags).capacity.requests_per_s
    found = plan(SMALL, f"load.rate={excess * most}", "prices.input=1", "prices.output=1", **flags)
    assert (found.overloaded, found.targets_met, found.goodput_per_s) == (True, False, 0)
    assert found.requests_per_s == pytest.approx(most, rel=0.01)
    assert found.api.requests_a_month == pytest.approx(excess * most * 730 * 3600)


def test_a_tenants_own_targets_limit_capacity(plan):
    strict = "traffic.tenants=[{name: a, targets: {tpot: {p95: 20ms}}}, {name: b}]"
    tenants, everyone, loose = (
        plan(LARGE, *each, **FOUR).capacity for each in ([strict], ["targets.tpot.p95=20ms"], [])
    )
    assert tenants.requests_per_s == everyone.requests_per_s < loose.requests_per_s


def test_a_reply_of_one_token_has_no_time_a_token(plan):
    found = plan(LARGE, "targets.tpot.p95=1ms", tokens=(500, 1), **FOUR)
    assert (found.tpot_ms, found.targets_met) == (None, True)
