"""Installs HEAD outside the checkout in each way that a user might, and serves a real model with each."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
import urllib.request
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "benchmarks"))
from servers import serving  # noqa: E402

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXTRAS = sorted(
    tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"].keys() - {"dev"}
)

# These extras need a collector, a cluster or a store, which their tests start.
TESTS = {
    "otel": ("one_trace", "tests/gateway/test_observability.py"),
    "ray": ("spans_two_nodes", "tests/parallel/test_ray.py"),
    "valkey": ("valkey", "tests/gateway/test_quotas.py"),
}


class Environment:
    def __init__(self, folder: Path, requirement: str) -> None:
        self.folder, self.command = folder, str(folder / "bin" / "tokenmill")
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        self.run("pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt", requirement)
        self.packages = {each["name"] for each in json.loads(self.run("pip", "list", "--format", "json"))}

    def run(self, program: str, *arguments: object) -> str:
        command = [str(self.folder / "bin" / program), *map(str, arguments)]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr[-3000:]}")
        return done.stdout

    @contextlib.contextmanager
    def smoked(self, *arguments: str) -> Iterator[str]:
        with serving([self.command, *arguments], self.folder / f"{arguments[0]}.log") as (url, _):
            self.run("tokenmill", "smoke", url, "--long-tokens", 256)
            yield url

    def serves(self, *arguments: str) -> None:
        with self.smoked("serve", *arguments):
            pass


def check_plain(own: Environment) -> None:
    """These commands read the files that are not Python."""
    if unwanted := own.packages & {"torch", "transformers"}:
        sys.exit(f"A plain install brought {', '.join(unwanted)}.")
    with own.smoked("serve", MODEL) as url, own.smoked("gateway", "--backend", url, "--store", str(own.folder / "db")):
        urllib.request.urlopen(url).close()
        own.run("tokenmill", "init")
        own.run("tokenmill", "plan", MODEL, "--gpu", "h100")
        own.run("tokenmill", "bench", url, "--requests", 2, "--record", "run.jsonl")
        own.run("tokenmill", "report", "run.jsonl")
    own.serves("sentence-transformers/all-MiniLM-L6-v2")


def check_extra(own: Environment, extra: str) -> None:
    match extra:
        case "media":
            own.serves("openai/whisper-tiny")
            with own.smoked("serve", "HuggingFaceTB/SmolVLM-256M-Instruct", "--max-image-edge", "512") as url:
                own.run("tokenmill", "bench", url, "--workload", "vision", "--requests", 1)
        case "speech":
            own.serves("rhasspy/piper-voices:en_US-ljspeech-medium")
        case "torch":
            own.serves(MODEL, "--backend", "torch", "--device", "cpu", "--dtype", "float32", "--max-model-len", "512")
        case _:
            results = own.folder / "results.xml"
            pytest = [sys.executable, "-m", "pytest", "-q", "-rs", "--junit-xml", results, "-k", *TESTS[extra]]
            subprocess.run(pytest, cwd=ROOT, env=os.environ | {"TEST_PYTHON": f"{own.folder}/bin/python"}, check=True)
            if "<skipped" in results.read_text():
                sys.exit(f"The {extra} extra was not checked, since its tests were skipped.")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        # The wheel is built from the sdist, and that from a clone, so neither can rest on a file that is not committed.
        subprocess.run(["git", "clone", "--quiet", ROOT, clone := Path(name, "clone")], check=True)
        subprocess.run([sys.executable, "-m", "build", "--quiet", "--outdir", name, clone], check=True)
        [wheel], [sdist] = (Path(name).glob(pattern) for pattern in ("*.whl", "*.tar.gz"))
        ways = {"wheel": wheel, "sdist": sdist, "git": f"git+{clone.as_uri()}"}
        ways |= {extra: f"{wheel}[{extra}]" for extra in EXTRAS}
        for way in sys.argv[1:] or ways:
            own = Environment(Path(name, way), str(ways[way]))
            check_extra(own, way) if way in EXTRAS else check_plain(own)
            print(f"{way}: works, with {len(own.packages)} packages", flush=True)
            shutil.rmtree(own.folder)


if __name__ == "__main__":
    main()
