"""Runs the kernel tests under AddressSanitizer with UndefinedBehaviorSanitizer, and then under ThreadSanitizer."""

import os
import platform
import subprocess
import sys
import sysconfig

from emulate import ROOT, build, run

COMPILER = os.environ.get("CXX", "g++")
SANITIZERS = {"address": ("address,undefined", "libasan.so"), "thread": ("thread", "libtsan.so")}
OPTIONS = {
    # Python frees little at exit.
    "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
    "UBSAN_OPTIONS": "print_stacktrace=1",
    "TSAN_OPTIONS": "halt_on_error=1",
    # NumPy's threads are not instrumented.
    "OPENBLAS_NUM_THREADS": "1",
}


def library(name: str) -> str:
    return subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip()


def check(name: str) -> None:
    kinds, runtime = SANITIZERS[name]
    flags = f"-fsanitize={kinds} -fno-sanitize-recover=all -g1"
    site = build(name, f"-DTOKENMILL_SANITIZE={flags.replace(' ', ';')}", f"-DPython_EXECUTABLE={sys.executable}")
    # Python is not instrumented, and has no C++ runtime for the sanitizer to find when it starts.
    preload = f"LD_PRELOAD={library(runtime)} {library('libstdc++.so')}"
    # Older runtimes fail under the address randomization of newer kernels.
    python = ["setarch", platform.machine(), "--addr-no-randomize", "env", preload, sys.executable, "-S"]
    # A sanitizer writes its report and ends the process, so what pytest had captured would be lost.
    pytest = ["-m", "pytest", "-q", "--capture=sys", "--noconftest", "-p", "no:cacheprovider", ROOT / "tests/backends"]
    run(*python, *pytest, PYTHONPATH=f"{site}{os.pathsep}{sysconfig.get_path('purelib')}", **OPTIONS)


if __name__ == "__main__":
    for name in sys.argv[1:] or SANITIZERS:
        check(name)
