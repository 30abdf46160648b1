import json
import subprocess

import numpy as np
import pytest
from support import checkpoints
from support.programs import model_logits
from support.servers import COMMAND

from tokenmill import SettingsError
from tokenmill.backends.cpu import CpuBackend, instruction_sets
from tokenmill.checkpoint import open_checkpoint
from tokenmill.lab.corpus import default_text
from tokenmill.lab.quality import measure_quality
from tokenmill.settings import QualitySettings
from tokenmill.text.tokenizer import Tokenizer


def measure(model, **settings):
    return measure_quality(QualitySettings.parse({"model": model, "context": 200, "chunks": 2, **settings}))


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_the_figures_match_a_direct_calculation(tmp_path, family):
    folder = checkpoints.save(tmp_path, family, **checkpoints.FAMILIES[family])
    tokens = Tokenizer(open_checkpoint(folder)).encode(default_text()[:2000], add_special_tokens=True)
    chunks = [[checkpoints.BOS, *tokens[at + 1 : at + 200]] for at in (0, 200)]

    def log_probabilities(quantization):
        backend = CpuBackend(quantization, 1, instruction_sets()[0])
        logits = np.concatenate([model_logits(backend, folder, chunk)[100:-1] for chunk in chunks]).astype(float)
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    exact, rough = log_probabilities("none"), log_probabilities("int4")
    divergence, targets = (np.exp(exact) * (exact - rough)).sum(1), (range(198), chunks[0][101:] + chunks[1][101:])
    result = measure(folder, quantization="int4", calibrate=False)
    assert (result.tokens, result.same_top_token) == (198, (exact.argmax(1) == rough.argmax(1)).mean())
    assert (result.kl_mean, result.kl_p99) == pytest.approx((divergence.mean(), np.percentile(divergence, 99)))
    assert result.perplexity == pytest.approx(np.exp(-rough[targets].mean()))
    assert result.unquantized_perplexity == pytest.approx(np.exp(-exact[targets].mean()))


def test_calibration_is_measured_unless_it_is_turned_off(tiny):
    calibrated, plain = (measure(tiny, quantization="int4", calibrate=flag) for flag in (True, False))
    assert calibrated.weight_bytes == plain.weight_bytes
    assert calibrated.kl_mean != plain.kl_mean


def test_more_bits_diverge_less(tiny):
    none, int8, int4 = (measure(tiny, quantization=name) for name in ("none", "int8", "int4"))
    assert 0 == none.kl_max < int8.kl_mean < int4.kl_mean / 20
    assert none.weight_bytes > int8.weight_bytes > int4.weight_bytes


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"short", "fewer than one --context of 200"), (b"\xff", "not UTF-8"), ("text".encode("utf-16-le"), "not UTF-8")],
)
def test_an_unusable_text_is_explained(tiny, tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(SettingsError, match=message):
        measure(tiny, text=tmp_path / "text")


def test_the_command_prints_a_table_or_json(tiny, tmp_path):
    (tmp_path / "text").write_text("~" * 130)
    command = [*COMMAND[:-1], "quality", tiny, "--quantization", "int4", "--context", "64", "--text", tmp_path / "text"]
    figures = json.loads(subprocess.check_output([*command, "--json"]))
    assert (figures["version"], figures["chunks"], figures["tokens"]) == (1, 2, 62)
    assert f"{figures['kl_mean']:.5f}" in subprocess.check_output(command, text=True)
