"""No figure from a simulated server passes for a real one."""

import json
from pathlib import Path

import pytest
from support import records
from support.endpoints import DONE, event
from support.servers import INSTANT, Server, eventually

LOAD = "--requests 2 --input-tokens 40 --output-tokens 4 --set prices.hour=2"
SAMPLES = Path(__file__).parents[1] / "product" / "formats" / "1"


@pytest.fixture(scope="module")
def simulated(tiny, tmp_path_factory):
    with Server(tiny, tmp_path_factory.mktemp("server"), *INSTANT) as server:
        yield server


@pytest.fixture(params=["server", "gateway"])
def endpoint(request, simulated, gateway):
    return gateway(simulated) if request.param == "gateway" else simulated


def assert_says_so(found):
    assert "was simulated" in found["printed"].split("\n")[0]
    assert found["simulated"]


def test_bench_says_so_and_is_not_priced(lab, endpoint):
    # Anthropic's replies have no fingerprint, so only the list of models tells.
    found = lab.bench(endpoint, f"{LOAD} --api messages")
    assert_says_so(found)
    assert found["cost"] == []
    assert "USD" not in found["printed"]
    assert json.loads(Path(found["record"]).read_text().split("\n")[0])["server"]["simulated"]


def test_diagnose_says_so_from_a_url_and_from_a_saved_page(lab, endpoint):
    eventually(lambda: "running" in endpoint.request("/metrics").text)
    assert_says_so(lab.result("diagnose", endpoint.url, "--duration", 0.1))
    assert_says_so(lab.result("diagnose", lab.write("metrics.txt", endpoint.request("/metrics").text)))


def test_smoke_and_eval_say_so(lab, simulated):
    assert_says_so(lab.result("smoke", simulated.url))
    suite = lab.write("suite.yaml", "max_tokens: 4\ncases:\n- {id: a, prompt: b, expect: {exact: c}}")
    assert_says_so(lab.result("eval", simulated.url, suite, "--repeats", 1))


def test_a_reply_gives_a_simulation_away_behind_any_proxy(lab, mock):
    first = event({"content": "word"}, system_fingerprint="tokenmill-1.0-simulated")
    found = lab.bench(mock(lambda *_: [first, event(finish="stop"), DONE]), LOAD)
    assert_says_so(found)
    assert found["cost"] == []
    assert_says_so(lab.result("diagnose", found["record"]))


def test_an_older_record_says_so_in_diagnose_compare_and_report(lab):
    older = SAMPLES / "bench.jsonl"
    real = records.record(lab.folder / "real.jsonl", records.stage(records.requests()), prices={"hour": 2})
    assert_says_so(lab.result("diagnose", older))
    assert_says_so(lab.result("compare", older, older))
    mixed = lab.result("compare", older, real, status=4)
    assert mixed["simulated"] == ["A"]
    assert "server of run 2 was simulated" in lab.run("report", real, older, "--csv", "rows.csv").split("\n")[0]
    assert "server of run 2 was simulated" in (lab.folder / "report.html").read_text().partition("<table")[0]
    rows = (lab.folder / "rows.csv").read_text().splitlines()
    assert [rows[index].split(",")[-2] for index in (0, 1, -1)] == ['"simulated"', "False", "True"]


def test_a_real_server_is_not_called_simulated(lab, serve):
    found = lab.bench(serve(), LOAD)
    assert not found["simulated"]
    assert found["cost"]
    assert "simulated" not in found["printed"].replace(str(lab.folder), "")
