"""Installs the newest release of each real client into build/clients, and runs their tests. Arguments go to pytest.

Several clients call outside hosts by default, so the tests run in a network namespace that has only loopback.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "build" / "clients"
PYTHON_PACKAGES = [
    "langchain",
    "langchain-openai",
    "llama-index-core",
    "llama-index-embeddings-openai-like",
    "llama-index-llms-openai-like",
    "pydantic-ai-slim[openai,anthropic]",
    "openai-agents",
    "litellm",
    "lm-eval[api]",
]
NODE_PACKAGES = ["@anthropic-ai/claude-code", "@openai/codex", "ai", "@ai-sdk/openai", "@ai-sdk/anthropic", "zod"]
TESTS = ["tests/clients"]


def output_of(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


def install() -> dict[str, str]:
    """Returns each package's version."""
    pip = WORK / "venv" / "bin" / "pip"
    if not pip.exists():
        output_of(sys.executable, "-m", "venv", WORK / "venv")
    output_of(pip, "install", "--quiet", "--no-compile", "--upgrade", *PYTHON_PACKAGES)
    output_of("npm", "install", "--silent", "--prefix", WORK, *(f"{name}@latest" for name in NODE_PACKAGES))

    installed = json.loads(output_of(pip, "list", "--format", "json"))
    python_versions = {each["name"].replace("_", "-"): each["version"] for each in installed}
    versions = {name: python_versions[name.partition("[")[0]] for name in PYTHON_PACKAGES}
    for name in NODE_PACKAGES:
        versions[name] = json.loads((WORK / "node_modules" / name / "package.json").read_text())["version"]
    return versions


def main() -> None:
    for program in ("npm", "unshare", "ip"):
        if not shutil.which(program):
            sys.exit(f"The clients' tests need {program} on PATH.")
    for name, version in install().items():
        print(name, version, flush=True)
    path = os.pathsep.join([str(WORK / "node_modules" / ".bin"), os.environ["PATH"]])
    as_root = ["--map-root-user"] if os.geteuid() else []
    isolated = ["unshare", "--net", *as_root, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    pytest = [sys.executable, "-m", "pytest", "--fail-on-skip", *(sys.argv[1:] or TESTS)]
    done = subprocess.run([*isolated, *pytest], cwd=ROOT, env=os.environ | {"PATH": path, "TEST_CLIENTS": str(WORK)})
    sys.exit(done.returncode)


if __name__ == "__main__":
    main()
