"""The small ops, shared KV and recurrent state on the torch backend."""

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
from tokenmill.backends.torch.states import StateBatch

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
