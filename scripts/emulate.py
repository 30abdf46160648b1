"""Runs the kernel tests for each instruction set that this processor lacks. Needs Debian.

The x86 kernels are built over SIMDe. The Arm kernels are cross-compiled as they would be on Arm, and run in
Debian's own arm64 Python under QEMU.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import nanobind

from tokenmill.backends.cpu import instruction_sets

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "build" / "emulation"
ARM_COMPILER = "aarch64-linux-gnu-g++"
# QEMU is slow at SVE and at pointer authentication, which the kernels do not use.
I8MM_PROCESSOR = "max,sve=off,sme=off,pauth=off"
DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
ARM_WHEELS = [*DEPENDENCIES, "pytest", "pytest-timeout"]


def run(*command: object, **environment: object) -> None:
    subprocess.run(list(map(str, command)), check=True, env=os.environ | {k: str(v) for k, v in environment.items()})


def require(present: object, package: str) -> None:
    if not present:
        sys.exit(f"Emulation needs {package}: sudo apt install {package}")


def build(name: str, *options: str) -> Path:
    """Returns a folder with a copy of the package, holding kernels built with these CMake options."""
    folder, site = WORK / name / "build", WORK / name / "site"
    shutil.rmtree(site, ignore_errors=True)
    shutil.copytree(ROOT / "src", site, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    common = ["-GNinja", "--log-level=WARNING", "-DCMAKE_BUILD_TYPE=Release", f"-Dnanobind_DIR={nanobind.cmake_dir()}"]
    run("cmake", "-S", ROOT, "-B", folder, *common, *options)
    run("cmake", "--build", folder, "--", "--quiet")
    run("cmake", "--install", folder, "--prefix", site)
    return site


def run_tests(python: object, paths: list[object], sets: list[str], only: str = "", **environment: object) -> None:
    # -S hides the installed package, and --noconftest the fixtures that need torch.
    pytest = ["-S", "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", ROOT / "tests/backends" / only]
    run(
        python,
        *pytest,
        PYTHONPATH=os.pathsep.join(map(str, paths)),
        TEST_INSTRUCTION_SETS=" ".join(sets),
        **environment,
    )


def check_x86(sets: list[str]) -> None:
    require(Path("/usr/include/simde").exists(), "libsimde-dev")
    site = build("x86", f"-DTOKENMILL_EMULATE={';'.join(sets)}", f"-DPython_EXECUTABLE={sys.executable}")
    run_tests(sys.executable, [site, sysconfig.get_path("purelib")], sets)


def fetch_arm_python(system: Path, wheels: Path) -> None:
    """Unpacks packages with a private apt state, which changes nothing on this machine."""
    state = WORK / "apt"
    for folder in (state / "lists" / "partial", state / "archives" / "partial", system):
        folder.mkdir(parents=True, exist_ok=True)
    (state / "status").touch()
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "APT::Sandbox::User": "root",
        "Debug::NoLocking": "true",
        "Dir::State": state,
        "Dir::State::status": state / "status",
        "Dir::Cache": state,
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    run(*apt, "update")
    run(*apt, "install", "--download-only", "--no-install-recommends", "python3", "libpython3-dev", "libstdc++6")
    for package in (state / "archives").glob("*.deb"):
        run("dpkg-deb", "--extract", package, system)
    version = (system / "usr/bin/python3").resolve().name.removeprefix("python")
    platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 37)]
    options = ["--only-binary=:all:", f"--python-version={version}", "--platform=manylinux2014_aarch64", *platforms]
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-warn-conflicts",
        "-c",
        ROOT / "constraints.txt",
        "-t",
        wheels,
        *options,
        *ARM_WHEELS,
    )


def check_arm() -> None:
    require(shutil.which(ARM_COMPILER), "g++-aarch64-linux-gnu")
    require(shutil.which("qemu-aarch64"), "qemu-user")
    system, wheels, python = WORK / "arm64", WORK / "wheels", WORK / "python"
    if not wheels.exists():
        fetch_arm_python(system, wheels)
    emulator = shlex.join(["qemu-aarch64", "-L", str(system), str(system / "usr/bin/python3")])
    python.write_text(f'#!/bin/sh\nQEMU_CPU=${{QEMU_CPU:-neoverse-n1}} exec {emulator} "$@"\n')
    python.chmod(0o755)
    site = build(
        "arm",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        f"-DCMAKE_CXX_COMPILER={ARM_COMPILER}",
        f"-DCMAKE_CXX_FLAGS=-idirafter {shlex.quote(str(system / 'usr/include'))}",
        f"-DPython_EXECUTABLE={python}",
        f"-DPython_INCLUDE_DIR={next(system.glob('usr/include/python3*'))}",
    )
    for processor, expected, builds in (
        (I8MM_PROCESSOR, "i8mm", ["neon", "portable"]),
        ("neoverse-n1", "neon", ["neon", "portable"]),
        ("cortex-a53", "portable", ["portable"]),
    ):
        program = f"import tokenmill.backends.cpu as cpu; assert cpu.choose_instruction_set('auto') == {expected!r}"
        program += f"; assert cpu.instruction_sets() == {builds}"
        run(python, "-S", "-c", program, PYTHONPATH=f"{site}{os.pathsep}{wheels}", QEMU_CPU=processor)
    run_tests(python, [site, wheels], ["neon"])
    run_tests(python, [site, wheels], ["neon"], "test_extensions.py", QEMU_CPU=I8MM_PROCESSOR)


def main() -> None:
    missing = sys.argv[1:] or [name for name in ("avx2", "avx512", "neon") if name not in instruction_sets()]
    if x86 := [name for name in missing if name != "neon"]:
        check_x86(x86)
    if "neon" in missing:
        check_arm()


if __name__ == "__main__":
    main()
