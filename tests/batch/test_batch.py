"""`tokenmill batch`, run as a user would."""

import fcntl
import json
import subprocess
import sys
from pathlib import Path

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from support.servers import CHAT, COMPLETIONS, HELLO, INSTANT, eventually

from tokenmill import LLM, SamplingParams
from tokenmill.batch.lines import MAX_LINE_BYTES, read_lines

EXAMPLE = Path(__file__).parents[2] / "examples" / "requests.jsonl"


def line(custom_id, url=CHAT, **body):
    body = ({"messages": HELLO} if url == CHAT else {}) | {"max_tokens": 8} | body
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


class Batch:
    def __init__(self, folder, model):
        self.source, self.target, self._model = folder / "in.jsonl", folder / "out.jsonl", model

    def write(self, *lines):
        self.source.write_text("".join(f"{line}\n" for line in lines))

    def command(self, *flags, named=True):
        arguments = ["batch", self.source, self.target, *(["--model", self._model] if named else []), *flags]
        return [sys.executable, "-P", "-m", "tokenmill", *map(str, arguments)]

    def run(self, *flags, status=0, **options):
        result = subprocess.run(self.command(*flags, **options), capture_output=True, text=True, timeout=300)
        assert (result.returncode, "Traceback" in result.stderr) == (status, False), result.stderr
        return result.stderr + result.stdout

    @property
    def results(self):
        return [json.loads(line) for line in self.target.read_text().splitlines()]


@pytest.fixture
def batch(tiny, tmp_path):
    return Batch(tmp_path, tiny)


def test_results_are_what_the_engine_gives_in_openais_shapes(batch, tiny):
    batch.write(line("chat", model=str(tiny), seed=1), line("raw", COMPLETIONS, prompt=["a", "b"], n=2, seed=1))
    assert "2 answered, 0 failed" in batch.run(named=False)
    bodies = {result["custom_id"]: result["response"]["body"] for result in batch.results}
    llm, params = LLM(tiny), SamplingParams(max_tokens=8, seed=1)
    assert ChatCompletion(**bodies["chat"]).choices[0].message.content == llm.chat(HELLO, params)[0].text
    assert Completion(**bodies["raw"]).choices[2].text == llm.generate("b", params)[0].text
    assert {(result["response"]["status_code"], result["error"]) for result in batch.results} == {(200, None)}


def test_the_example_runs(batch):
    batch.source.write_bytes(b"\xef\xbb\xbf" + EXAMPLE.read_bytes().replace(b"\n", b"\r\n").rstrip())
    assert "3 answered" in batch.run(*INSTANT, "--served-model-name", "HuggingFaceTB/SmolLM2-360M-Instruct")


def test_bad_lines_are_reported_by_number_and_can_be_mended(batch):
    bad = {
        2: ("{not json", "not valid JSON"),
        3: ("[1]", "JSON object"),
        4: (line("good"), "already used on line 1"),
        5: (line(5), "custom_id: should be text"),
        6: (line("url", "/v1/embeddings"), "url: should be"),
        7: (line("hot", temperature=-1), "temperature"),
        8: (line("long", COMPLETIONS, prompt=[5] * 2000), "maximum context length"),
        9: (line("stream", stream=True), "stream: is not supported"),
        10: (line("other", model="gpt"), "--served-model-name"),
    }
    batch.write(line("good"), *(text for text, _ in bad.values()), "", line("last"))
    messages = batch.run(*INSTANT, status=3).splitlines()
    errors = {result["error"]["line"]: result["error"]["message"] for result in batch.results if result["error"]}
    assert errors.keys() == bad.keys()
    for number, (_, cause) in bad.items():
        assert cause in errors[number]
        assert f"{batch.source}, line {number}: {errors[number]}" in messages
    batch.run(*INSTANT, status=3)
    assert len(batch.results) == 11

    batch.write(line("hot"), line("last"), line("good"))
    assert "1 answered, 0 failed, 2 done in an earlier run" in batch.run(*INSTANT)
    assert sorted(result["custom_id"] for result in batch.results) == ["good", "hot", "last"]


def test_a_killed_run_resumes_with_no_loss_or_duplicate(batch):
    batch.write(*(line(str(number)) for number in range(300)))
    kept = b""
    for tear in (b"", b'{"id":"batch_req_12', b"\0\0\0"):
        with subprocess.Popen(batch.command("--simulate", "--max-num-seqs", 4), stderr=subprocess.DEVNULL) as process:
            eventually(
                lambda before=kept: batch.target.exists() and batch.target.stat().st_size > len(before) + 2000, 120
            )
            process.kill()
        data = batch.target.read_bytes()
        assert data.startswith(kept)
        kept = data[: data.rindex(b"\n") + 1]
        batch.target.write_bytes(kept + tear)
    assert "done in an earlier run" in batch.run(*INSTANT)
    assert batch.target.read_bytes().startswith(kept)
    assert sorted(int(result["custom_id"]) for result in batch.results) == list(range(300))
    assert "0 answered, 0 failed, 300 done" in batch.run(*INSTANT)


def test_an_output_that_belongs_to_something_else_is_left_alone(batch):
    def refused(*flags):
        before = batch.target.read_bytes()
        message = batch.run(*INSTANT, *flags, status=1)
        assert batch.target.read_bytes() == before
        return message

    batch.write(line("a"))
    batch.run(*INSTANT)
    assert "not another" in refused("--served-model-name", "another")
    with batch.target.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "Another run is writing" in refused()
    batch.write(line("a", temperature=0))
    assert "'a' that the input no longer has" in refused()
    batch.target.write_text("my notes")
    assert "line 1: this is not a result" in refused()
    batch.target = batch.source
    assert "both the input and the output" in refused()


@pytest.mark.parametrize(
    ("data", "cause"), [(None, "Cannot read"), (b"\n", "has no requests"), (line("a").encode("utf-16"), "not UTF-8")]
)
def test_an_unusable_input_is_refused_whole(batch, data, cause):
    if data is not None:
        batch.source.write_bytes(data)
    assert cause in batch.run(*INSTANT, status=1)
    assert not batch.target.exists()


def test_with_no_model_to_be_found_the_first_bad_line_is_shown(batch):
    batch.write(line("a", model="m", max_tokens="8"))
    assert "give --model. Line 1: max_tokens" in batch.run(named=False, status=1)


def test_a_line_too_long_is_not_taken_for_a_blank_one(tmp_path):
    (path := tmp_path / "in.jsonl").write_bytes(b" " * (MAX_LINE_BYTES + 1) + b'{"custom_id": "a"}\n\n{}')
    assert [(line.number, "has over" in str(line.error)) for line in read_lines(path)] == [(1, True), (3, False)]


def test_a_result_counts_its_cut_prompts(batch):
    prompts = {"cut": [[5, 6, 7], [5]], "whole": [[5, 6]]}
    batch.write(*(line(name, COMPLETIONS, prompt=own, truncate_prompt_tokens=2) for name, own in prompts.items()))
    batch.run(*INSTANT)
    counts = {result["custom_id"]: result["response"].get("truncated_inputs") for result in batch.results}
    assert counts == {"cut": 1, "whole": None}
