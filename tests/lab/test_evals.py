import json
import math
import os
import signal

import pytest
from support import checkpoints
from support.endpoints import DONE, DROP, event, refusal, rows, says, tokens, usage, words_of
from support.servers import INSTANT, eventually

from tokenmill.errors import SettingsError
from tokenmill.lab.evals.graders import Expect, Response
from tokenmill.lab.evals.suite import load_suite
from tokenmill.lab.runs.run import load_run

SUITE = """\
cases:
  - {id: sum, group: maths, prompt: sum, expect: {number: 4}}
  - {id: capital, prompt: capital, expect: {exact: Paris}}
  - {id: slow, prompt: slow, expect: {regex: ok}}
  - {id: lost, prompt: lost, expect: {regex: ok}}
  - {id: cut, prompt: cut, expect: {regex: ok}}
  - {id: own, prompt: "<filler 1k> own", expect: {python: "graders.py:echoes"}}
"""
GRADERS = "def echoes(text, prompt):\n    return text == prompt.split()[-1]\n"
CALL = {"tool_call": {"name": "f", "arguments": {"n": 1}}}


@pytest.mark.parametrize(
    ("expect", "right", "wrong"),
    [
        ({"exact": ["Paris", 42]}, [" Paris\n", "42"], ["paris", "Paris."]),
        ({"exact": "Paris", "ignore_case": True}, ["PARIS"], ["Lyon"]),
        ({"regex": r"^\d+$"}, ["12"], ["a12"]),
        ({"number": 1234.5}, ["First 7, then $1,234.50.", "1.2345e3"], ["1234.5 or 3", "-1234.5", "none"]),
        ({"number": 5, "tolerance": 0.1}, ["4.95", "3-5"], ["4.8"]),
        ({"json_schema": {"type": "number"}}, ["1", "```json\n2\n```"], ["NaN", "true", "It is 1"]),
        (CALL, [[("f", '{"n": 1.0, "more": 2}')]], [[], [("g", '{"n": 1}')], [("f", '{"n": true}')], [("f", "{")]]),
    ],
)
def test_each_grader_can_pass_and_fail(expect, right, wrong):
    def fault(said):
        return Expect.model_validate(expect).fault(Response(said) if isinstance(said, str) else Response("", said))

    assert [fault(said) for said in right] == [None] * len(right)
    assert all(map(fault, wrong))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("regex: ok}}\n  - {id: lost", "regex: '.*'}}\n  - {id: lost", "line 4: .*passes the wrong reply ''"),
        ("{exact: Paris}", "{regex: P}, wrong: Perth", "line 3: .*passes the wrong reply 'Perth'"),
        ("{exact: Paris}", "{exact: Paris}, right: paris", "line 3: .*fails this reply"),
        (":echoes", ":always", "line 7: .*passes the wrong reply"),
        (":echoes", ":unsure", "line 7: .*returned None, not True or False"),
        (":echoes", ":absent", "line 7: .*has no function absent"),
        ("graders.py", "absent.py", "line 7: .*cannot load"),
        ("exact: Paris", "exakt: Paris", "line 3: .*Did you mean exact"),
        ("exact: Paris", "exact: 1.10", "line 3: .*put it in quotes"),
        ("exact: Paris", "json_schema: {enum: [SE, NO]}", "line 3: .*NO could be text or not"),
        ("exact: Paris", "json_schema: {items: {requird: [a]}}", "line 3: .*Did you mean required"),
        ("exact: Paris", "json_schema: {$ref: '#/$defs/gone'}", "line 3: .*is not in this schema"),
        ("exact: Paris", "json_schema: {$schema: 5}", "line 3: .*should be a URI"),
        ("exact: Paris", "regex: 'a{99999999999}'", "line 3: .*not a regular expression"),
        ("cases:", "name: suite #7\ncases:", "line 1: YAML drops what follows a #"),
        ("exact: Paris", "regex: '('", "line 3: .*not a regular expression"),
        ("exact: Paris", "json_schema: {type: text}", "line 3: .*not valid in a JSON Schema"),
        ("exact: Paris", "tool_call: f", "line 3: .*does not offer"),
        ("id: capital", "id: sum", "line 3: .*names two cases"),
        ("<filler 1k>", "<filler lots>", "line 7: .*like <filler 2k>"),
    ],
)
def test_a_suite_that_is_wrong_or_cannot_fail_is_refused(lab, old, new, message):
    lab.write("graders.py", GRADERS + "def always(text): return True\ndef unsure(text): pass\n")
    with pytest.raises(SettingsError, match=f"suite.yaml, {message}"):
        load_suite(str(lab.write("suite.yaml", SUITE.replace(old, new))))


def test_text_in_a_suite_is_kept_as_it_was_written(lab):
    text = 'cases: [{id: 1, prompt: "\\ud83d\\ude00", expect: {exact: [+49151, 0x1F, no, 2024-01-31]}}]'
    [case] = load_suite(str(lab.write("suite.yaml", text))).file.cases
    assert (case.prompt, case.expect.exact) == ("\U0001f600", ["+49151", "0x1F", "no", "2024-01-31"])


UNRULY = """
import os, pathlib, time

def grade(text):
    print("noise")
    if text == "crash":
        os._exit(1)
    if text == "hang":
        pathlib.Path("hung").write_text(str(os.getpid()))
        time.sleep(60)
    return text == "fine"
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_grader_that_prints_crashes_or_hangs_loses_nothing(lab, mock, number):
    lab.write("g.py", UNRULY)
    cases = [{"id": said, "prompt": said, "expect": {"python": "g.py:grade"}} for said in ("crash", "fine", "hang")]
    endpoint, hung = mock(lambda body, _: says(words_of(body)[0])), lab.folder / "hung"
    suite = lab.write("suite.json", json.dumps({"cases": cases}))
    with lab.start("eval", endpoint.url, suite, "--concurrency", 1, "--record", "r", "--json", "-") as process:
        grader = int(eventually(lambda: hung.exists() and hung.read_text()))
        process.send_signal(number)
        if number == signal.SIGKILL:
            os.kill(grader, number)
        out, _ = process.communicate()
    assert [answer.result for answer in load_run(lab.folder / "r").answers[:2]] == ["not_measured", "right"]
    if number == signal.SIGINT:
        assert (process.returncode, json.loads(out)["quality"]["not_measured"]) == (130, 8)


def test_the_starter_suite_has_a_control_of_its_own_for_each_case():
    cases = load_suite("starter").file.cases
    assert {case.group for case in cases} == {"tools", "json", "recall"}
    assert all(case.wrong for case in cases)


def answer(body, _):
    scripts = {"sum": says("2 + 2 = 4"), "capital": says("Lyon"), "slow": [60], "own": says("own")}
    scripts |= {"lost": refusal(502, "no upstream"), "cut": [event({"content": "no"}), DROP]}
    return scripts[words_of(body)[-1]]


def test_a_timeout_or_routing_error_is_not_measured_and_never_wrong(lab, mock):
    endpoint, _ = mock(answer), lab.write("graders.py", GRADERS)
    command = ["eval", endpoint.url, lab.write("suite.yaml", SUITE), "--timeout", 2, "--repeats", 2]
    result = lab.result(*command)
    quality = result["quality"]
    assert [quality[name] for name in ("right", "wrong", "not_measured")] == [4, 2, 6]
    assert quality["low"] < quality["score"] == pytest.approx(2 / 3)
    assert (quality["groups"]["maths"]["score"], result["succeeded"], result["failed"]) == (1, 6, 6)
    assert max(len(words_of(each.body)) for each in endpoint.seen) == 1001
    for bar, status in (("30%", 0), ("60%", 4), ("90%", 3)):
        lab.run(*command, "--set", f"quality.min_score={bar}", status=status)


def test_a_suite_runs_during_a_load_test_and_is_counted_apart(lab, mock):
    endpoint = mock(lambda body, _: says("4") if words_of(body) == ["sum"] else tokens(body, 0.2))
    suite = lab.write("suite.yaml", "\n".join(SUITE.splitlines()[:2]))
    result = lab.bench(endpoint, f"--requests 8 --concurrency 2 --eval {suite}")
    assert (result["succeeded"], result["quality"]["right"]) == (8, 3)
    assert rows(result, "answer")[0]["under_load"]
    assert endpoint.peak == 3
    bar = "--requests 1 --set quality.min_score=90%"
    assert "quality bar was not checked" in lab.bench(endpoint, bar)["printed"]
    wrong = lab.bench(mock(), f"{bar} --eval {suite} --set targets.ttft.p95=1min --set targets.tpot.p95=1min")
    assert (wrong["targets_met"], "The quality bar was missed" in wrong["printed"]) == (False, True)


@pytest.mark.parametrize("api", ["chat", "messages"])
def test_our_server_passes_smoke_and_answers_the_starter_suite(lab, serve, tiny, api):
    call = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Nairobi"}}\n</tool_call>'
    model = checkpoints.copy(tiny, lab.folder)
    checkpoints.edit_json(model / "config.json", max_position_embeddings=3000)
    server = serve(*INSTANT, model=model, script=[{"match": "Nairobi right", "text": call}])
    assert lab.result("smoke", server.url, "--api", api)["passed"]
    result = lab.result("eval", server.url, "--api", api, "--repeats", 1)
    results = {row["case"]: row["result"] for row in rows(result, "answer")}
    assert [results[case] for case in ("weather", "list", "recall-4k-middle")] == ["right", "wrong", "not_measured"]


def test_smoke_catches_a_server_that_cuts_buffers_and_never_refuses(lab, mock):
    def lax(body, _):
        return [event({"content": "text"}, "stop", usage=usage(body, 20) | {"prompt_tokens": 512}), DONE]

    result = lab.result("smoke", mock(lax).url, status=3)
    for check, words in zip(result["checks"], ["was cut", "buffers", "was text", "was answered"], strict=True):
        assert (check["passed"], words in check["detail"]) == (False, True)


ONE_CASE = "cases: [{id: a, prompt: hi, max_tokens: 4, expect: {exact: x}}]"


def test_agreement_sees_what_quantization_changes(lab, serve):
    exact, rough = serve("--quantization", "none"), serve("--quantization", "int4")
    suite = lab.write("suite.yaml", ONE_CASE)
    same, near = (lab.result("eval", each.url, suite, "--against", exact.url)["agreement"] for each in (exact, rough))
    assert (same["method"], same["same_top_token"], same["perplexity"]) == ("text", 1, same["reference_perplexity"])
    assert near["same_top_token_low"] < near["same_top_token"] < 1
    assert near["reference_perplexity"] == same["perplexity"] != near["perplexity"]


def test_endpoints_that_cannot_score_a_text_are_compared_on_their_replies(lab, mock):
    def replies(text):
        def entry(token):
            tops = [{"token": token, "logprob": math.log(0.5)}, {"token": "c", "logprob": math.log(0.125)}]
            return tops[0] | {"top_logprobs": tops[: 1 if token == "c" else 2]}

        chunks = [{"choices": [{"delta": {"content": t}, "logprobs": {"content": [entry(t)]}}]} for t in text]
        return mock(lambda *_: [*chunks, event(finish="stop"), DONE])

    suite = lab.write("suite.yaml", ONE_CASE)
    found = lab.result("eval", replies("abxyz").url, suite, "--against", replies("abcde").url)["agreement"]
    assert (found["method"], found["tokens"]) == ("replies", 120)
    assert (found["same_top_token"], found["reference_perplexity"]) == pytest.approx((2 / 3, 2))
    assert found["perplexity"] == pytest.approx(32 ** (1 / 3))
    silent = mock()
    result = lab.result("eval", silent.url, suite, "--against", silent.url, status=4)
    assert "gave no log probabilities" in result["printed"]
