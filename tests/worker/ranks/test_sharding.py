"""Every family in every layout, with threads standing in for ranks; and the layouts that are refused."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import checkpoints, devices, gemma_checkpoints, ggufs, nvfp4, qwen_checkpoints
from support.programs import assert_logits, model_logits, random_tokens
from support.specs import model_spec

from tokenmill import SettingsError
from tokenmill.backends.cpu import CpuBackend, instruction_sets
from tokenmill.backends.step import Chunk, Sampling, StateBlocks
from tokenmill.backends.torch import plain
from tokenmill.backends.torch.distributed import TPGroup
from tokenmill.checkpoint import open_checkpoint, read_model_spec
from tokenmill.checkpoint.weights import Weights
from tokenmill.frontend.prepare import prepare_model
from tokenmill.kv.layout import CacheConfig, CacheLayout
from tokenmill.kv.spec import FullAttentionSpec, SlidingWindowSpec
from tokenmill.models.decoder import Decoder
from tokenmill.settings import EngineSettings, ServeSettings
from tokenmill.sizing.gpu import Gpu
from tokenmill.sizing.host import Allowance
from tokenmill.sizing.limits import Limits
from tokenmill.sizing.parallel import Split, split_model
from tokenmill.stored import SCHEMES, Coded

pytestmark = devices.QUIET

TOKENS = random_tokens(61)


class Threads(TPGroup):
    def __init__(self, part, model, board, barrier):
        super().__init__(part, model, torch.zeros(0))
        self._board, self._barrier = board, barrier

    def _swap(self, value):
        self._board[self.part.tp_rank] = value
        self._barrier.wait()
        values = list(self._board)
        self._barrier.wait()
        return values

    def all_reduce(self, x):
        x.copy_(sum(self._swap(x.clone())))

    def all_gather(self, x):
        return torch.cat(self._swap(x))

    def all_to_all(self, x, sent, received):
        parts = [each[self.part.tp_rank] for each in self._swap(x.split(sent))]
        assert list(map(len, parts)) == received
        return torch.cat(parts)


def steps_of(folder):
    architecture = read_model_spec(open_checkpoint(folder)).for_context(len(TOKENS))
    cache = CacheConfig.of(architecture.cache_specs, len(TOKENS))
    num_kv_blocks = 4 * cache.num_tables
    num_blocks = num_kv_blocks + (cache.state.num_state_blocks if cache.state else 0)
    blocks = np.random.default_rng(0).permutation(num_blocks).tolist()
    own = blocks[num_kv_blocks:]
    steps = []
    for start, end in ((0, 37), (37, 60), (60, 61)):
        state = StateBlocks(read=own if start else [], write=own) if own else None
        steps.append([Chunk(0, TOKENS, 61, start, end, end - start, blocks[:num_kv_blocks], Sampling(), state=state)])
    return architecture, Limits(61, 1, 40, 40, num_blocks, cache=cache), steps


def sharded_logits(folder, split, **options):
    architecture, limits, steps = steps_of(folder)
    meetings = [([None] * split.tp_size, threading.Barrier(split.tp_size, timeout=30)) for _ in split.stages]
    inboxes = [queue.SimpleQueue() for _ in range(len(split.parts) + split.tp_size)]

    def rank(part):
        backend, tp_group = devices.backend(False, **options), Threads(part, architecture, *meetings[part.stage])
        forward = Decoder(architecture, open_checkpoint(folder).weights(), backend, part)
        program, logits = backend.compile(forward, limits, tp_group), []
        for step in steps:
            tp_group.passed = [] if part.is_first else inboxes[part.rank].get(timeout=30)
            assert bool(program.run(step)) == part.samples
            inboxes[part.rank + split.tp_size].put(tp_group.passed)
            logits.append(program.logits())
        return np.concatenate(logits)

    with ThreadPoolExecutor(len(split.parts)) as pool:
        return list(pool.map(rank, split.parts))[-split.tp_size]


@pytest.mark.parametrize("family", [*checkpoints.FAMILIES, "gemma4"])
def test_every_family_in_every_layout_matches_one_process(tmp_path, family):
    config = (checkpoints.FAMILIES | gemma_checkpoints.FAMILIES)[family] | {"vocab_size": 403, "intermediate_size": 144}
    if family == "lfm2":
        config |= {"full_attn_idxs": [1, 3], "block_auto_adjust_ff_dim": False, "conv_bias": True}
    config |= {"num_experts": 8, "moe_intermediate_size": 128} if family == "qwen3_moe" else {}
    config |= {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True} if family == "llama" else {}
    folder = checkpoints.save(tmp_path, family, **config)
    architecture, limits, steps = steps_of(folder)
    expected = model_logits(devices.backend(False), folder, TOKENS)
    # Gemma 4's last four layers share KV.
    most_stages = (1, 1, 4) if family == "gemma4" else (1,) * architecture.num_layers
    # Four ways replicate the two KV heads.
    splits = [
        Split((architecture.num_layers,), 4),
        Split((1, architecture.num_layers - 1), 2),
        Split(most_stages),
    ]
    for split in splits + [replace(splits[1], by_expert=True)] * bool(architecture.moes):
        assert_logits(sharded_logits(folder, split), expected, folder)

    def native(part):
        backend = CpuBackend("int8", 1, instruction_sets()[0])
        forward = Decoder(architecture, open_checkpoint(folder).weights(), backend, part)
        return backend.compile(forward, limits)

    alone, stages = native(None), list(map(native, splits[2].parts))
    for step in steps:
        passed = np.empty((2, step[0].end - step[0].start, architecture.hidden_size), np.float32)
        assert [stage.run(step, passed) for stage in stages] == [[]] * (len(stages) - 1) + [alone.run(step)]
        assert np.array_equal(stages[-1].logits(), alone.logits())
    # The first stage receives nothing, so it can make its own room.
    for stage, wrong in ((stages[0], passed[:1]), (stages[1], passed[:1]), (stages[1], None)):
        with pytest.raises(ValueError, match="does not fit the step"):
            stage.run(step, wrong)


def k_quants(name):
    return ggufs.TYPES.Q4_K if name.endswith("ssm_out.weight") else ggufs.TYPES.Q8_0


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_next", "qwen3_vl_moe"])
def test_a_quantized_gguf_file_is_sharded_with_its_own_order_of_value_heads(tmp_path, family):
    """A rank has several runs of the output projection's columns, and each is a part of a block of Q4_K."""
    folder = checkpoints.save(tmp_path, family, **qwen_checkpoints.FAMILIES[family])
    path = tmp_path / "model.gguf"
    ggufs.write(folder, path, k_quants)
    expected = model_logits(devices.backend(False), path, TOKENS)
    num_layers = read_model_spec(open_checkpoint(path)).num_layers
    for split in (Split((num_layers,), 4), Split((1, num_layers - 1), 2, by_expert=True)):
        assert_logits(sharded_logits(path, split), expected, path)


@pytest.mark.parametrize("kind", ["IQ3_S", "IQ2_XS", "NVFP4", "modelopt"])
def test_codebooks_and_nvfp4_are_sharded(tmp_path, kind):
    def kind_of(name):
        return ggufs.TYPES[kind] if name.endswith("ssm_out.weight") else ggufs.TYPES.IQ4_NL

    folder = checkpoints.save(tmp_path / "plain", "qwen3_5_moe", **qwen_checkpoints.FAMILIES["qwen3_5_moe"])
    path = tmp_path / "quantized"
    if kind == "modelopt":
        nvfp4.quantize(folder, path, kind, with_fp8=False)
    else:
        ggufs.write(folder, path, kind_of)
    expected = model_logits(devices.backend(False), path, TOKENS)
    assert_logits(sharded_logits(path, Split((4,), 2)), expected, path)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_int4_groups_are_the_same_when_sharded(tmp_path, family):
    folder = checkpoints.save(tmp_path, family, **checkpoints.FAMILIES[family])
    expected = model_logits(devices.backend(False, precision="int4"), folder, TOKENS)
    assert_logits(sharded_logits(folder, Split((2,), 2), precision="int4"), expected, folder)


@devices.KERNELS
def test_dispatched_rows_use_their_one_expert_with_a_weight_of_one(tmp_path, fused):
    folder = checkpoints.save(tmp_path, "gpt_oss", **checkpoints.FAMILIES["gpt_oss"])
    backend, checkpoint = devices.backend(fused), open_checkpoint(folder)
    mixture = (
        Decoder(read_model_spec(checkpoint), checkpoint.weights(), backend, None)
        .model.layers[0]
        .feed_forward.experts.weights
    )
    rows, chosen = torch.randn(7, 64, device=devices.DEVICE), [5, 0, 0, 3, 5, 1, 0]
    scores = torch.eye(6, device=devices.DEVICE)[chosen]
    expected = [
        plain.linear(
            plain.activate(plain.linear(row, mixture.gate_up, at), mixture.gate_up.activation), mixture.down, at
        )
        for row, at in zip(rows[:, None], chosen, strict=True)
    ]
    actual = devices.kernels_of(fused).experts(rows, replace(mixture, active=1), scores)
    torch.testing.assert_close(actual, torch.cat(expected), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantized_columns_are_cut_without_changing_a_weight(scheme):
    rng, formula = np.random.default_rng(0), SCHEMES[scheme].formula
    fields = [rng.random((3, 512 // width), np.float32) for width in (128, 16, 256, 32)]
    whole = Coded(scheme, rng.integers(0, 16, (3, 512), np.uint8), tuple(fields[: formula.__code__.co_argcount - 1]))
    for columns in (range(96), range(96, 512), range(256, 512)):
        assert np.array_equal(whole.cut(columns).floats(), whole.floats()[:, columns])


def test_a_rank_reads_only_its_own_layers_and_rows(tiny, monkeypatch):
    read, stored = {}, Weights._stored

    def noting(self, name, *shape):
        found = stored(self, name, *shape)
        return replace(found, read=lambda rows: (read.setdefault(found.name, set()).update(rows), found.read(rows))[1])

    monkeypatch.setattr(Weights, "_stored", noting)
    checkpoint = open_checkpoint(tiny)
    Decoder(read_model_spec(checkpoint), checkpoint.weights(), devices.backend(False), Split((1, 1), 2).parts[3])
    # The first row of each table shows that they differ.
    assert (read.pop("model.embed_tokens"), read.pop("lm_head")) == ({0}, {0, *range(200, 400)})
    assert all(name.startswith("model.layers.1.") for name in read)
    rows = [read[f"model.layers.1.{name}_proj"] for name in ("self_attn.q", "self_attn.k", "mlp.up")]
    assert rows == [set(range(32, 64)), set(range(16, 32)), set(range(64, 112))]


SMOL = model_spec(30, 576, 1536, 9, 3, 64, 49152)
MIXED = model_spec(24, 1024, 96, 16, 8, 16, 49155, "mixtral", num_local_experts=12, num_experts_per_tok=2)
HYBRID = model_spec(4, 64, 1024, 4, 4, 16, 400, "lfm2", full_attn_idxs=[1])
DELTA = model_spec(4, 64, 1024, 8, 2, 32, 400, "qwen3_5", linear_num_key_heads=4, linear_value_head_dim=16)
SHARED = model_spec(
    4,
    64,
    64,
    8,
    2,
    32,
    400,
    "qwen3_5_moe",
    num_experts=8,
    num_experts_per_tok=2,
    moe_intermediate_size=256,
    shared_expert_intermediate_size=64,
)


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        (
            SMOL,
            {"tensor_parallel_size": 2},
            "2 does not divide the model's 9 heads and 3 KV heads. Sizes that work: 3, 9.",
        ),
        (
            MIXED,
            {"tensor_parallel_size": 4},
            "of an MLP 96 wide. Sizes that work: 2. Any --pipeline-parallel-size up to 24",
        ),
        (MIXED, {"tensor_parallel_size": 8, "enable_expert_parallel": True}, "12 experts. Sizes that work: 2, 4."),
        (MIXED, {"tensor_parallel_size": 16, "quantization": "int4"}, "would cut the weights' groups of 32"),
        (HYBRID, {"tensor_parallel_size": 4}, "of a convolution 64 wide. Sizes that work: 2."),
        (DELTA, {"tensor_parallel_size": 8}, "4 key heads of the model's linear attention. Sizes that work: 2, 4."),
        (DELTA, {"tensor_parallel_size": 4, "quantization": "int4"}, "at every 16 columns. Sizes that work: 2."),
        (SHARED, {"tensor_parallel_size": 4, "enable_expert_parallel": True}, "an MLP 64 wide. Sizes that work: 2."),
        (model_spec(30, 576, 1536, 1, 1, 64, 49152), {"tensor_parallel_size": 2}, "No size above 1 works"),
        (SMOL, {"tensor_parallel_size": 3, "enable_expert_parallel": True}, "needs a model with experts"),
        (SMOL, {"pipeline_parallel_size": 31}, "there are 30 layers. Any size up to that works"),
        (SMOL, {"pipeline_parallel_size": 2, "pipeline_layers": "20, 11"}, "adds up to 31"),
        (SMOL, {"pipeline_layers": [20, 10]}, "needs --pipeline-parallel-size 2"),
        (SMOL, {"pipeline_parallel_size": 2, "pipeline_layers": "30,0"}, "such as 18,14"),
        (SMOL, {"enable_expert_parallel": True}, "needs a --tensor-parallel-size over 1"),
        (SMOL, {"distributed_executor_backend": "ray"}, "has no effect without"),
        (SMOL, {"pipeline_parallel_size": 2, "profile": True}, "--profile works on one rank only"),
        (SMOL, {"role": "decode", "kv_transfer_key": "short"}, "of 16 characters or more"),
        (SMOL, {"role": "decode", "kv_transfer_key": "k" * 16, "enable_prefix_caching": False}, "needs prefix caching"),
        (SMOL, {"role": "decode", "kv_transfer_port": 9000}, "has no effect without --role prefill"),
        (SMOL, {"role": "prefill", "kv_transfer_address": "a..b"}, "should be a host name"),
        (SMOL, {"kv_transfer_port": 9000}, "has no effect without --role prefill"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_those_that_do(shape, settings, message):
    with pytest.raises(SettingsError, match=message):
        split_model(shape, ServeSettings.parse({"model": "m"} | settings, {}), settings.get("quantization") == "int4")


def test_the_last_stage_has_fewer_layers_for_its_head_but_never_none():
    def stages(count, **more):
        return split_model(SMOL, EngineSettings(model="m", pipeline_parallel_size=count, **more), False).stages

    assert (stages(2), stages(2, pipeline_layers="1,29")) == ((19, 11), (1, 29))
    assert all(sum(stages(count)) == 30 and min(stages(count)) > 0 for count in range(2, 31))


def test_stages_of_a_windowed_model_hold_no_more_than_their_share_of_a_block():
    full = FullAttentionSpec(num_kv_heads=2, head_size=64)
    windowed = SlidingWindowSpec(num_kv_heads=2, head_size=64, window=1024)
    specs = [full if layer % 6 == 5 else windowed for layer in range(48)]
    cache = CacheConfig.of(specs, 32768)
    for part in Split((24, 24)).parts:
        own = CacheLayout.of(cache, [specs[layer] for layer in part.layers])
        places = [own.attention_places[layer] for layer in range(24)]
        assert (len(set(places)), 2 * own.block_bytes) == (24, CacheLayout.of(cache, specs).block_bytes)
        is_full = [place.table in cache.tables_of(cache.full) for place in places]
        assert is_full == [layer % 6 == 5 for layer in part.layers]


def test_a_model_that_fits_no_machine_is_planned_over_two(tmp_path, monkeypatch):
    folder = checkpoints.save(tmp_path, hidden_size=512, intermediate_size=8192, num_hidden_layers=4)
    base = {"model": str(folder), "quantization": "none", "max_model_len": 64, "max_num_batched_tokens": 16}
    alone = prepare_model(EngineSettings(**base, threads=1)).plan
    monkeypatch.setattr("tokenmill.sizing.memory._RANK_BYTES", 0)
    # Open requests take a sixteenth of any budget, and suffix drafts a 256th.
    fixed_overhead = alone.overhead - alone.requests - alone.suffix_cache
    free = int((fixed_overhead + 0.75 * alone.weights) / (1 - 1 / 16 - 1 / 256))
    monkeypatch.setattr("tokenmill.frontend.prepare.free_memory", lambda: Allowance(free, "free"))
    for settings in ({}, {"pipeline_parallel_size": 2}):
        with pytest.raises(SettingsError, match="The weights need"):
            prepare_model(EngineSettings(**base, **settings, threads=1))
    spread = prepare_model(
        EngineSettings(**base, threads=1, pipeline_parallel_size=2, distributed_executor_backend="ray")
    )
    assert spread.plan.weights == pytest.approx(alone.weights / 2, rel=0.02)


def test_each_rank_needs_a_gpu_and_graphs_need_a_step_with_no_wait_for_the_host(tiny, monkeypatch):
    monkeypatch.setattr("tokenmill.worker.platforms.torch._usable_gpu", lambda: Gpu("H100", (9, 0), 80 << 30, count=2))

    def setup(**settings):
        return prepare_model(EngineSettings(model=str(tiny), **settings))

    with pytest.raises(SettingsError, match="4 ranks, which need a GPU each, but this machine shows 2"):
        setup(tensor_parallel_size=2, pipeline_parallel_size=2)
    with pytest.raises(SettingsError, match="--backend cpu needs the cpu backend, but --tensor-parallel-size needs"):
        setup(tensor_parallel_size=2, backend="cpu")
    alone, ways, stages = setup(), setup(tensor_parallel_size=2), setup(pipeline_parallel_size=2)
    assert (ways.engine_config.platform.graphs, stages.engine_config.platform.graphs) == (
        alone.engine_config.platform.graphs,
        False,
    )
    assert ways.plan.limits.blocks / alone.plan.limits.blocks == pytest.approx(2, rel=0.02)
