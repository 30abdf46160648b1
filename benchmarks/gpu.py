"""Checks the GPU backend, and times it on random weights in Llama 3.1 8B's shape. It needs no network and no build.

Each stage is a process of its own with a time limit, and a stage that fails does not stop the others. Every result is
appended to results.jsonl as soon as it is known. docs/guides/serve/gpu.md has the commands.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpu_results import Results, summary

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
# Each with its files in tests/gpu.
CHECKS = {
    "kernels": ["test_kernels.py", "test_overflow.py", "test_composed_ops.py"],
    "startup": ["test_kernel_check.py"],
    "models": ["test_models.py", "test_hybrid_engine.py"],
    "scale": ["test_scale.py"],
}
PEERS = ("transformers", "vllm")
# As in gpu_engines.py, which this process does not import, so that it starts with no package installed.
ENGINES = ("tokenmill", "tokenmill-fp8", "tokenmill-int4", *PEERS)
STAGE_SECONDS = 450
# The first imports on a fresh machine read gigabytes.
MACHINE_SECONDS = 120
# A test that hangs costs only its own result.
TEST_SECONDS = 200


def pytest_command(stage: str, options: argparse.Namespace) -> list[str]:
    # The tests of memory sizing need the GPU to themselves.
    workers = 1 if stage == "scale" or options.device == "cpu" else min(12, os.cpu_count() or 1)
    return [
        *("-m", "pytest", "-q", "--tb=short", "--noconftest", "-p", "no:cacheprovider"),
        *("-p", "xdist.plugin", "-p", "pytest_timeout", "-p", "support.gpu_report"),
        # Tests run in workers, which are replaced if one crashes or hangs.
        *(f"--numprocesses={workers}", "--max-worker-restart=1000"),
        *(f"--timeout={TEST_SECONDS}", "--timeout-method=thread"),
        # The suite makes warnings errors, but another version of a library must not fail a check by warning.
        *("-W", "default"),
        *("-k", options.keywords),
        *(str(ROOT / "tests" / "gpu" / name) for name in CHECKS[stage]),
    ]


def environment(stage: str, options: argparse.Namespace, work: Path) -> dict[str, str]:
    inherited = [str(Path(path).resolve()) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    own = {
        "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT / "tests"), *inherited]),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "TEST_DEVICE": options.device,
        "TRITON_INTERPRET": "1" if options.device == "cpu" else "0",
        "GPU_STAGE": stage,
        "GPU_RESULTS": str(options.output / "results.jsonl"),
        "XDG_CACHE_HOME": str(work / "cache"),
        "HF_HUB_OFFLINE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
    }
    if stage in CHECKS:
        own["OMP_NUM_THREADS"] = "1"
    return os.environ | own


def run_stage(stage: str, command: list[str], seconds: float, options: argparse.Namespace, work: Path) -> bool:
    print(f"Running {stage}, for at most {seconds:g} s.", flush=True)
    started = time.monotonic()
    with (options.output / "log.txt").open("a+", errors="replace") as log:
        print(f"\n===== {stage} =====", file=log, flush=True)
        first = log.tell()
        process = subprocess.Popen(
            [sys.executable, *command],
            cwd=ROOT,
            env=environment(stage, options, work),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            outcome = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "timed out"
        finally:
            # With its workers, which would otherwise keep the GPU's memory.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(first)
        last_lines = [] if outcome == "passed" else log.read().strip().splitlines()[-3:]
    Results(options.output / "results.jsonl", stage).add(
        "stage", outcome=outcome, seconds=round(time.monotonic() - started, 1), last_lines=last_lines
    )
    return outcome == "passed"


def parse_options() -> argparse.Namespace:
    stages = [*CHECKS, *ENGINES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "stages", nargs="*", help=f"of {', '.join(stages)}; default: the checks, tokenmill, and each installed peer"
    )
    parser.add_argument("--output", type=Path, default=Path("gpu-results"), help="for results.jsonl and log.txt")
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses a tiny model in Triton's interpreter"
    )
    parser.add_argument("-k", dest="keywords", default="", help="only the checks that match, as in pytest")
    parser.add_argument("--stage-seconds", type=float, default=STAGE_SECONDS, help=f"at most {STAGE_SECONDS}")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(stages):
        parser.error(f"no such stage: {', '.join(sorted(unknown))}; there are {', '.join(stages)}")
    if not 0 < options.stage_seconds <= STAGE_SECONDS:
        parser.error(f"--stage-seconds must be above 0 and at most {STAGE_SECONDS}")
    options.stages = options.stages or [*CHECKS, "tokenmill", *filter(importlib.util.find_spec, PEERS)]
    options.output = options.output.resolve()
    return options


def run_stages(options: argparse.Namespace, work: Path) -> bool:
    if not run_stage("machine", [str(HERE / "gpu_machine.py")], MACHINE_SECONDS, options, work):
        return False
    passed = []
    for stage in options.stages:
        timing = [str(HERE / "gpu_engines.py"), stage, str(work / "model")]
        command = pytest_command(stage, options) if stage in CHECKS else timing
        passed.append(run_stage(stage, command, options.stage_seconds, options, work))
    return all(passed)


def main() -> None:
    options = parse_options()
    options.output.mkdir(parents=True, exist_ok=True)
    results = Results(options.output / "results.jsonl")
    earlier = len(results.read())
    # So that the running stage is ended and the summary is printed.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))
    try:
        with tempfile.TemporaryDirectory() as work:
            passed = run_stages(options, Path(work))
    finally:
        print(f"\n{summary(results.read()[earlier:])}\n\nThe results and the log are in {options.output}.")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
