"""Says what to install if this machine cannot build Tokenmill. It must run on old Pythons too."""

import importlib.util
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

PROBE = "#include <atomic>\nint main() { std::atomic<int> a; a.notify_all(); return []<int N = 0>() { return N; }(); }"


def compiles(compiler: str) -> bool:
    command = [*shlex.split(compiler), "-std=c++20", "-fsyntax-only", "-x", "c++", "-"]
    try:
        return subprocess.run(command, input=PROBE.encode(), capture_output=True).returncode == 0
    except OSError:
        return False


def main(compiler: str) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"Python is {sys.version.split()[0]}, but 3.11 or newer is needed. Try: make PYTHON=python3.11")
    if not compiles(compiler):
        sys.exit(
            f"The kernels need a C++20 compiler (GCC 11 or Clang 14, or newer), and `{compiler}` is not one.\n"
            "  Debian, Ubuntu: sudo apt install g++\n"
            "  Fedora, RHEL:   sudo dnf install gcc-c++\n"
            "  macOS:          xcode-select --install\n"
            "To use another compiler, set CXX."
        )
    if not (Path(sysconfig.get_path("include")) / "Python.h").exists() or not importlib.util.find_spec("ensurepip"):
        sys.exit(
            "Python's headers and its venv module are needed.\n"
            "  Debian, Ubuntu: sudo apt install python3-dev python3-venv\n"
            "  Fedora, RHEL:   sudo dnf install python3-devel"
        )


if __name__ == "__main__":
    main(sys.argv[1])
