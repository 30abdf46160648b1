"""Runs the AMX kernels on a processor that lacks AMX, over the scalar model in tests/emulation."""

import contextlib
import ctypes
import os
import subprocess
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "emulation" / "amx_model.cpp"
DEFECTS = {"unsigned weights": 1, "last row lost": 2}


class AmxFaultError(Exception):
    """A real processor would have faulted."""


def build_model(folder):
    library = folder / "amx_model.so"
    compiler = os.environ.get("CXX", "g++")
    # Under `make sanitize`, the compiler itself must not load the sanitizer.
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    flags = ["-std=c++20", "-O2", "-ffp-contract=off", "-shared", "-fPIC"]
    subprocess.run([compiler, *flags, SOURCE, "-o", library], check=True, env=environment)
    model = ctypes.CDLL(str(library))
    model.amx_stop.restype = ctypes.c_char_p
    model.amx_products.restype = ctypes.c_long
    return model


@contextlib.contextmanager
def modelled(model):
    model.amx_start()
    try:
        yield model
    finally:
        fault = model.amx_stop()
    if fault:
        raise AmxFaultError(fault.decode())
