import subprocess
import sys
from pathlib import Path

from tokenmill import LLM

ROOT = Path(__file__).parent.parent


def test_the_batch_example_runs(tiny):
    assert b"Why is the sky blue?" in subprocess.check_output([sys.executable, ROOT / "examples/batch.py", tiny])


def test_the_example_script_is_valid(tiny):
    llm = LLM(tiny, simulate=True, simulate_script=ROOT / "examples/script.yaml")
    assert llm.generate("the weather")[0].text == "It is sunny."


def test_a_machine_with_no_compiler_is_told_what_to_install():
    command = [sys.executable, ROOT / "scripts/check_machine.py", "no-such-compiler"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "apt install g++" in result.stderr
