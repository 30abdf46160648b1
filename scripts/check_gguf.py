"""Checks our reading of GGUF files that llama.cpp's own converter and llama-quantize made from tiny checkpoints.

The converter's float32 file must give transformers' logits. Each quantized file must give the logits of its own
weights, which llama-quantize turns back into a float32 file, and must load with no matrix rounded again,
unless it is in FP8.
The cases are in tests/support/gguf_cases.py.
"""

import argparse
import fnmatch
import multiprocessing
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from check_vocabularies import check_vocabularies

from tokenmill.arrays import Array
from tokenmill.backends.cpu import CpuBackend, instruction_sets
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.checkpoint import open_checkpoint, read_model_spec
from tokenmill.errors import CheckpointError

ROOT = Path(__file__).resolve().parents[1]
NUM_TOKENS = 48
# Relative errors of a token's logits. A wrong order of rows or a lost scale gives about 1.
# KV is float16, which rounds by 2^-11, and a few layers add up their errors.
FLOAT_TOLERANCE = 0.01
# The kernels round activations to 8 bits in groups of 32, which is about 0.6% at each of some twenty matrices.
KERNEL_TOLERANCE = 0.08
# Where two experts all but tie, rounding may choose the other. So with experts or with rounded activations, the errors
# of this share of tokens are compared, and otherwise those of all.
SHARE_OF_TOKENS = 0.75


class ToolError(Exception):
    """One of llama.cpp's programs failed."""


class LlamaCpp:
    def __init__(self, source: Path, programs: Path) -> None:
        self.source = source
        self.programs = programs

    def convert(self, folder: Path, to: Path, *flags: str) -> Path:
        """In a fork, which saves importing torch again."""
        log = to.with_suffix(".log")
        arguments = [str(folder), "--outfile", str(to), "--outtype", "f32", *flags]
        process = multiprocessing.get_context("fork").Process(target=self._run_converter, args=(arguments, log))
        process.start()
        process.join()
        if process.exitcode:
            raise ToolError(f"convert_hf_to_gguf.py failed:\n{log.read_text()[-2000:]}")
        return to

    def quantize(self, path: Path, to: Path, mix: str, *flags: str) -> Path:
        command = [str(self.programs / "llama-quantize"), *flags, str(path), str(to), mix, "1"]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if result.returncode:
            raise ToolError(f"llama-quantize failed:\n{result.stderr[-2000:]}")
        return to

    def dequantize(self, path: Path, to: Path) -> Path:
        return self.quantize(path, to, "F32", "--allow-requantize")

    def _run_converter(self, arguments: list[str], log: Path) -> None:
        script = str(self.source / "convert_hf_to_gguf.py")
        sys.argv = [script, *arguments]
        sys.stdout = sys.stderr = log.open("w", buffering=1)
        runpy.run_path(script, run_name="__main__")


class Report:
    def __init__(self) -> None:
        self.num_failures = 0

    def note(self, name: str, passed: bool, text: str) -> None:
        self.num_failures += not passed
        print(f"{'ok' if passed else 'FAILED':<7}{name:<58}{text}", flush=True)

    def compare(self, name: str, actual: Array, expected: Array, tolerance: float, has_experts: bool) -> None:
        errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
        error = errors.max()
        if has_experts or tolerance > FLOAT_TOLERANCE:
            error = np.quantile(errors, SHARE_OF_TOKENS)
        passed = bool(error <= tolerance and np.isfinite(errors).all())
        self.note(name, passed, f"error {error:.1e}, limit {tolerance:g}, worst token {errors.max():.1e}")


def check(name: str, case: Any, llama_cpp: LlamaCpp, place: Path, report: Report) -> None:
    from support.programs import model_logits, random_tokens

    def on_kernels(label: str, path: Path, expected: Array, tolerance: float) -> None:
        backend = CpuBackend("none", 1, instruction_sets()[0])
        report.compare(f"{label}, kernels", model_logits(backend, path, tokens, 32), expected, tolerance, has_experts)
        for notice in backend.precisions.notices():
            report.note(label, " from FP8 " in notice, notice)

    tokens = random_tokens(NUM_TOKENS)
    folder = place / "checkpoint"
    folder.mkdir()
    case.save(folder, llama_cpp)
    expected = case.expected_logits(folder, tokens)
    converted = llama_cpp.convert(folder, place / "converted.gguf", *case.converter_flags)
    has_experts = bool(read_model_spec(open_checkpoint(converted)).moes)
    actual = model_logits(ReferenceBackend(), converted, tokens)
    report.compare(f"{name}, reference", actual, expected, FLOAT_TOLERANCE, has_experts)
    on_kernels(name, converted, expected, KERNEL_TOLERANCE if case.is_quantized else FLOAT_TOLERANCE)

    for mix in case.mixes:
        label = f"{name} {mix}"
        flags = case.quantizer_flags(converted, mix)
        quantized = llama_cpp.quantize(converted, place / f"{mix}.gguf", mix, *flags)
        print(f"{'':<7}{label:<58}{open_checkpoint(quantized).quantization}")
        dequantized = llama_cpp.dequantize(quantized, place / f"{mix}-dequantized.gguf")
        expected = model_logits(ReferenceBackend(), dequantized, tokens)
        actual = model_logits(ReferenceBackend(), quantized, tokens)
        report.compare(f"{label}, reference", actual, expected, FLOAT_TOLERANCE, has_experts)
        on_kernels(label, quantized, expected, KERNEL_TOLERANCE)
        quantized.unlink()
        dequantized.unlink()

    if case.check_more:
        case.check_more(folder, converted, llama_cpp, report)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source folder")
    parser.add_argument("programs", type=Path, help="the folder that has llama-quantize")
    parser.add_argument("cases", nargs="*", help="patterns of cases' names (default: all, and the tokenizers)")
    arguments = parser.parse_args()
    llama_cpp = LlamaCpp(arguments.source.resolve(), arguments.programs.resolve())
    for needed in (llama_cpp.source / "convert_hf_to_gguf.py", llama_cpp.programs / "llama-quantize"):
        if not needed.is_file():
            parser.error(f"{needed} is missing")

    # The converter needs its own gguf package, which is newer than PyPI's.
    sys.path[:0] = [str(ROOT / "tests"), str(llama_cpp.source / "gguf-py"), str(llama_cpp.source)]
    import torch
    from support.gguf_cases import CASES

    # A fork has no other thread of its parent's.
    torch.set_num_threads(1)
    names = [name for name in CASES if any(fnmatch.fnmatch(name, pattern) for pattern in arguments.cases or ["*"])]
    if not names:
        parser.error(f"no case matches; the cases are {', '.join(CASES)}")

    report = Report()
    if not arguments.cases:
        report.note("vocabularies", check_vocabularies(llama_cpp.source), "")
    for name in names:
        with tempfile.TemporaryDirectory() as place:
            try:
                check(name, CASES[name], llama_cpp, Path(place), report)
            except (ToolError, CheckpointError) as error:
                report.note(name, False, str(error))
    print(f"{len(names)} cases, {report.num_failures} failures")
    return int(report.num_failures > 0)


if __name__ == "__main__":
    sys.exit(main())
