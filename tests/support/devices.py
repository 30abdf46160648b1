"""Where the torch backend's tests run: on CPU tensors with Triton's interpreter, or with TEST_DEVICE=cuda on a GPU."""

import importlib.util
import os

import pytest
import torch

from support import skips
from tokenmill.backends.torch.backend import TorchBackend
from tokenmill.backends.torch.forms import Forms

DEVICE = os.environ.get("TEST_DEVICE", "cpu")
ON_GPU = DEVICE == "cuda"
# Tensors are tiny, and threads that spin for each other make a busy machine far slower.
torch.set_num_threads(1)

KERNELS = pytest.mark.parametrize("fused", [False, True], ids=["plain", "triton"])
# The interpreter's products in bfloat16 are garbage.
NARROW = ["bfloat16", "float16"] if ON_GPU else ["float16"]
# Triton's interpreter turns one-element arrays into numbers, and computes masked lanes too.
QUIET = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::RuntimeWarning")


def backend(fused, dtype="float32", precision="none", kv="float16", has_fp8=True):
    if fused:
        pytest.importorskip("triton")
    return TorchBackend(Forms(precision, (), has_fp8=has_fp8), DEVICE, dtype, kv, fused)


def kernels_of(fused):
    if fused:
        pytest.importorskip("triton")
    return importlib.import_module(f"tokenmill.backends.torch.{'fused' if fused else 'plain'}")


@pytest.fixture
def few_splits(monkeypatch):
    """The interpreter takes as long over an empty split as over a full one."""
    if not ON_GPU and importlib.util.find_spec("triton"):
        for name, value in (("_ENOUGH_PROGRAMS", 1), ("_FEWEST_SPLITS", 1)):
            monkeypatch.setattr(f"tokenmill.backends.torch.fused.attention.{name}", value)


def needs_fp8():
    if ON_GPU and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip(skips.expected("this GPU has no FP8"))
