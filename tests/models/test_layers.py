"""What a decoder's layers become on a backend, and the specs that have no layer."""

from dataclasses import replace

import pytest

from tokenmill.backends.cpu import CpuBackend
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.checkpoint import open_checkpoint, read_model_spec
from tokenmill.errors import CheckpointError
from tokenmill.models.decoder import Decoder
from tokenmill.models.spec import Mamba2Spec
from tokenmill.sizing.limits import Limits

MAMBA = Mamba2Spec(hidden_size=64, num_heads=2, head_size=32, num_groups=1, ssm_state_size=16, kernel_size=4)


@pytest.mark.parametrize(
    ("block", "change", "named"),
    [
        ("mixer", lambda _: MAMBA, "a block of the kind Mamba2"),
        ("feed_forward", lambda _: None, "only one block"),
        ("feed_forward", lambda mlp: replace(mlp, gated=False), "an MLP with no gate"),
    ],
)
def test_a_block_with_no_layer_is_refused_by_name(tiny, block, change, named):
    checkpoint = open_checkpoint(tiny)
    model = read_model_spec(checkpoint)
    first, second = model.layers
    changed = replace(second, **{block: change(getattr(second, block))})
    with pytest.raises(CheckpointError, match=f"Layer 1 of llama has {named}, which the engine cannot run"):
        Decoder(replace(model, layers=(first, changed)), checkpoint.weights(), ReferenceBackend())


@pytest.mark.parametrize("precision", ["none", "int8", "int4"])
def test_a_plain_decoder_runs_only_fused_kernels(tiny, precision):
    checkpoint = open_checkpoint(tiny)
    backend = CpuBackend(precision, 1, "portable")
    decoder = Decoder(read_model_spec(checkpoint), checkpoint.weights(), backend)
    names = [name for name, _ in backend.compile(decoder, Limits(16, 1, 16, 1, 1)).start_timing()]
    # The second layer, less the rows that it drops before its MLP.
    last_layer = [name for name in names if name != "select rows"][-11:-3]
    attention = ["add and norm", "qkv matmul", "rope", "attention", "output matmul"]
    assert last_layer == [*attention, "add and norm", "gate and up matmul", "down matmul"]
    assert "copy" not in names
