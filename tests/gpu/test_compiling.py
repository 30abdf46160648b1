"""Triton's compiler needs no GPU, but cannot share a process with its interpreter."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tokenmill.backends.torch

SCRIPT = Path(__file__).parents[1] / "support" / "compile_kernels.py"


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_and_fits_the_smallest_shared_memory(capability):
    pytest.importorskip("triton")
    env = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, "-P", SCRIPT, str(capability)], capture_output=True, text=True, env=env)
    assert not done.returncode, done.stderr[-4000:]
    shared = json.loads(done.stdout)
    sources = "".join(
        path.read_text() for path in Path(tokenmill.backends.torch.__file__).with_name("fused").glob("*.py")
    )
    launched = set(re.findall(r"^ +(_\w+)\[", sources, re.MULTILINE))
    assert shared.keys() == launched - ({"_to_fp8"} if capability < 89 else set())
    assert max(shared.values()) <= (99 if capability == 80 else 227) << 10
