"""The small ops, shared KV and recurrent state on the torch backend."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import devices
from support.composed import ComposedOpsTests, Hybrid, tokens_of
from support.delta_rule import DeltaNet, DeltaRuleTests
from support.devices import QUIET, few_splits  # noqa: F401
from support.gates_and_images import GatesAndImagesTests

from tokenmill.backends.step import StateBlocks
from tokenmill.backends.torch.cache import KvCache
from tokenmill.backends.torch.conv import Convolution
from tokenmill.backends.torch.delta_rule import DeltaRule
from tokenmill.backends.torch.states import StateBatch, StateStaging
from tokenmill.backends.torch.weights import Norm

pytestmark = [QUIET, pytest.mark.usefixtures("few_splits")]


class TestTorch(ComposedOpsTests):
    @pytest.fixture(params=[False, True], ids=["plain", "triton"])
    def backend(self, request):
        return devices.backend(request.param)


class TestTorchGatesAndImages(GatesAndImagesTests):
    @pytest.fixture(params=[False, True], ids=["plain", "triton"])
    def backend(self, request):
        return devices.backend(request.param)


class TestTorchDeltaRule(DeltaRuleTests):
    assert_same = ComposedOpsTests.assert_same

    @pytest.fixture
    def backend(self):
        """The delta rule is the same under either set of kernels."""
        return devices.backend(devices.ON_GPU)


def test_padded_decodes_keep_states_and_snapshots_and_write_nowhere_else():
    eager, padded = (Hybrid(devices.backend(devices.ON_GPU)).start() for _ in range(2))
    padded.program.capture()
    prompts = [tokens_of(20, seed) for seed in range(3)]
    owns = [eager.own_blocks() for _ in prompts]
    snapshot = eager.snapshot_blocks()
    steps = [[eager.chunk(tokens[:14], 0, StateBlocks([], own)) for tokens, own in zip(prompts, owns, strict=True)]]
    # Three requests run in the graph for four.
    for end in (15, 16, 17):
        states = [StateBlocks(own, own) for own in owns]
        if end == 16:
            states[1].snapshots = [(16, snapshot)]
        steps.append([eager.chunk(tokens[:end], end - 1, state) for tokens, state in zip(prompts, states, strict=True)])
    steps.append([eager.chunk(prompts[1][:17], 16, StateBlocks(snapshot, owns[0]))])

    for step in steps:
        expected = np.concatenate([eager.formula(chunk.tokens)[chunk.start :] for chunk in step])
        for model in (eager, padded):
            np.testing.assert_allclose(model.run(*step), expected, atol=1e-4)
    real_blocks = [model.program.cache.stripes[:, : Hybrid.NUM_BLOCKS] for model in (eager, padded)]
    assert torch.equal(*real_blocks)


def test_a_convolution_reads_no_value_on_the_host():
    """A tensor on the meta device has none, so anything that would wait for a GPU raises."""
    model = Hybrid(devices.backend(False)).start()
    [layer, _] = model.convs
    cache = KvCache(model._forward, model.program._limits, torch.float16, torch.device("meta"))
    sizes = {"token_chunks": (4,), "chunks": (4, 5), "snapshots": (4, 3), "blocks": (99,)}
    batch = StateBatch(**{name: torch.empty(size, dtype=torch.int64, device="meta") for name, size in sizes.items()})
    assert Convolution(layer, cache)(torch.empty(4, layer.width, device="meta"), batch).shape == (4, layer.width)


def test_a_delta_rules_graph_reads_each_new_decode_and_leaves_drafts_to_eager_steps(monkeypatch):
    # Groups of two, so that the graph for four has several.
    monkeypatch.setattr("tokenmill.backends.torch.states._GROUP_FLOATS", 2 * 6 * 32 * 16)
    model = DeltaNet(devices.backend(devices.ON_GPU))
    model.program.capture()
    replay = model.program._replays[4]
    replayed = []
    model.program._replays[4] = lambda: replayed.append(replay())
    prompts = [tokens_of(20, seed) for seed in range(3)]
    owns = [model.own_blocks() for _ in prompts]
    snapshot = model.snapshot_blocks()

    def step(start, end, **more):
        pairs = zip(prompts, owns, strict=True)
        return [model.chunk(text[:end], start, StateBlocks(own if start else [], own), **more) for text, own in pairs]

    steps = [step(0, 14, drafted=2), step(14, 15, num_replayed=2), step(15, 16), step(16, 17)[::-1]]
    steps[2][2].state.snapshots = [(16, snapshot)]
    steps.append([*step(17, 18)[1:], model.chunk(prompts[2][:17], 16, StateBlocks(snapshot, owns[0]))])
    for chunks in steps:
        expected = np.concatenate([model.formula(chunk.tokens)[chunk.start :] for chunk in chunks])
        np.testing.assert_allclose(model.run(*chunks), expected, atol=2e-4)
    assert len(replayed) == 3
    # Block 0 has the attention layer's KV.
    unused = set(range(1, model.program.cache.spare_block)).difference(snapshot, *owns)
    assert not model.program.cache.stripes[:, list(unused)].any()


@pytest.mark.parametrize(("end", "more"), [(16, {}), (150, {"drafted": 3, "num_replayed": 2})], ids=["decode", "long"])
def test_a_delta_rule_reads_no_value_on_the_host(end, more):
    model = DeltaNet(devices.backend(False))
    meta = torch.device("meta")
    limits = model.program._limits
    cache = KvCache(model.program._forward, limits, torch.float16, meta)
    layer = model.layers[0]
    delta_rule = DeltaRule(layer, cache)
    delta_rule._layer = replace(layer, norm=Norm(layer.norm.weight.to(meta), layer.norm.epsilon))
    own = model.own_blocks()
    chunk = model.chunk(tokens_of(end), 15, StateBlocks(own, own, [(16, model.snapshot_blocks())]), **more)
    batch = StateStaging(cache.map, limits, meta).stage([chunk], padded_to=0)
    qkvz, ba = (torch.empty(end - 15, table.shape[1], device=meta) for table in model.inputs[0])
    assert delta_rule(qkvz, ba, batch).shape == (end - 15, layer.value_width)


def test_a_state_that_was_checked_is_checked_again_if_its_blocks_change():
    model = DeltaNet(devices.backend(False))
    own = model.own_blocks()
    model.run(model.chunk(tokens_of(1), 0, StateBlocks([], own)))
    own[-1] = 10_000
    with pytest.raises(ValueError, match="outside the cache"):
        model.run(model.chunk(tokens_of(2), 1, StateBlocks(own, own)))


def test_a_decodes_segments_are_views_of_the_buffer_that_never_moves():
    """A graph keeps none of its inputs alive, so any other tensor would be freed while it still reads it."""
    model = DeltaNet(devices.backend(False))
    batch = model.program._staging.stage([model.chunk([1], 0, None)], padded_to=4).states
    [group] = batch.segments.groups
    tensors = [group.rows, group.reads, group.writes, group.own_saves[0], group.snapshot_saves[0]]
    assert {each.untyped_storage().data_ptr() for each in tensors} == {batch.blocks.untyped_storage().data_ptr()}
