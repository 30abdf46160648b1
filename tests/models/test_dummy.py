"""--load-format dummy and --hf-overrides."""

import contextlib
import csv
import json

import numpy as np
import pytest
from support import checkpoints, gemma_checkpoints, ggufs, qwen_checkpoints
from support.hub import Hub
from support.programs import random_tokens, run_forward
from support.servers import HELLO, MESSAGES

from tokenmill import LLM, CheckpointError, SamplingParams, SettingsError
from tokenmill.backends.cpu import CpuBackend, instruction_sets
from tokenmill.backends.ops import Linear
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.reference.program import ReferenceProgram
from tokenmill.batch.run import run_batch
from tokenmill.checkpoint.dummy import Dummy
from tokenmill.checkpoint.dummy.forms import DeclaredForms
from tokenmill.checkpoint.dummy.values import RandomRows
from tokenmill.checkpoint.layouts import BareConfig
from tokenmill.checkpoint.overrides import overridden
from tokenmill.checkpoint.packed import packed_files
from tokenmill.json_config import Config
from tokenmill.kv.layout import CacheConfig
from tokenmill.models.decoder import Decoder
from tokenmill.models.families import read_spec
from tokenmill.settings import BatchSettings
from tokenmill.stored import SCHEMES, Stored

FAMILIES = checkpoints.FAMILIES | qwen_checkpoints.FAMILIES | gemma_checkpoints.FAMILIES
PARAMS = SamplingParams(max_tokens=24, ignore_eos=True, logprobs=1, temperature=0)
PROMPT = random_tokens(40)
LLAMA = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 2000,
    "max_position_embeddings": 512,
}


def dummy(model, **settings):
    return LLM(model, **{"load_format": "dummy", "threads": 1, "speculate": "off"} | settings)


def logprobs(llm):
    return [each.logprob for each in llm.generate(PROMPT, PARAMS)[0].choices[0].logprobs]


@pytest.fixture
def config_file(tmp_path):
    def write(config=LLAMA, **changes):
        path = tmp_path / "any name.json"
        path.write_text(json.dumps(config | changes))
        return path

    return write


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_takes_the_memory_of_its_real_weights_and_does_not_repeat_itself(family, tmp_path):
    folder = checkpoints.save(tmp_path, family, **FAMILIES[family])
    real_bytes = LLM(folder, threads=1, weight_cache=False)._model.weight_bytes
    for path in folder.glob("*.safetensors"):
        path.unlink()
    llm = dummy(folder)
    [choice] = llm.generate(PROMPT, PARAMS)[0].choices
    assert llm._model.weight_bytes == real_bytes
    assert len(set(choice.token_ids)) > 4
    # Neither uniform, at log(1 / 400) = -6, nor certain.
    assert all(-5.5 < each.logprob < -0.1 for each in choice.logprobs)


def test_a_bare_config_chats_and_spells_any_text(config_file):
    llm = dummy(config_file(tie_word_embeddings=True))
    [result] = llm.chat(HELLO, PARAMS)
    assert len(set(result.choices[0].token_ids)) > 8
    tokenizer = llm._model.tokenizer
    text = "Grüße, 世界! the quick fox\n"
    tokens = tokenizer.encode(text)
    assert b"".join(tokenizer.pieces[token] for token in tokens).decode() == text
    assert tokenizer.size == 2000
    assert len(tokens) < len(text.encode())


def test_a_bare_config_without_the_flag_says_which_flag(config_file):
    with pytest.raises(CheckpointError, match=r"is only a config.*--load-format dummy"):
        LLM(config_file())


def test_a_batch_runs_on_a_bare_config_and_resumes_only_on_the_same_one(config_file, tmp_path):
    source = tmp_path / "in.jsonl"
    body = {"model": "m", "prompt": "a", "max_tokens": 2}
    source.write_text(json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": body}))

    def run(config):
        given = {"model": str(config), "served_model_name": ["m"], "load_format": "dummy", "threads": 1}
        return run_batch(BatchSettings.parse(given), source, tmp_path / "out.jsonl")

    assert run(config_file()).answered == 1
    assert run(config_file()).earlier == 1
    with pytest.raises(SettingsError, match="its model was"):
        run(config_file(num_hidden_layers=1))


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "qwen3_5_moe_text", "num_experts_per_tok": 2, "shared_expert_intermediate_size": 64},
        {"model_type": "gemma4_text", "enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0},
    ],
    ids=["qwen", "gemma"],
)
def test_tokens_spread_evenly_over_experts(config_file, monkeypatch, config):
    sizes = {"num_hidden_layers": 8, "num_experts": 16, "moe_intermediate_size": 32, "num_key_value_heads": 2}
    if "qwen" in config["model_type"]:
        sizes |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32}
    checkpoint = Dummy(BareConfig(config_file(**config, **sizes, head_dim=64)))
    model = read_spec(checkpoint.config)
    loads = []
    experts = ReferenceProgram.experts

    def counting(self, x, moe, router_input=None):
        scores = self.linear(x if router_input is None else router_input, moe.router)
        loads.append(np.bincount(np.argsort(scores)[:, -2:].ravel(), minlength=16) / (2 * len(scores) / 16))
        return experts(self, x, moe, router_input)

    monkeypatch.setattr(ReferenceProgram, "experts", counting)
    backend = ReferenceBackend()
    cache = CacheConfig.of(model.cache_specs, 256, use_windows=False)
    tokens = np.random.default_rng(0).integers(model.vocab_size, size=256).tolist()
    run_forward(backend, Decoder(model, checkpoint.weights(), backend), tokens, cache=cache)
    assert len(loads) == 8
    assert 0.3 < np.min(loads) < np.max(loads) < 2


def test_a_deep_model_stays_finite(config_file):
    assert np.isfinite(logprobs(dummy(config_file(num_hidden_layers=200, hidden_size=64, intermediate_size=64)))).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"pipeline_parallel_size": 2},
        {"backend": "torch", "dtype": "float32"},
        {"tensor_parallel_size": 2, "dtype": "float32"},
    ],
    ids=str,
)
def test_ranks_and_backends_get_the_same_model(config_file, settings):
    path = config_file()
    with contextlib.closing(dummy(path, quantization="none", **settings)) as llm:
        np.testing.assert_allclose(logprobs(llm), logprobs(dummy(path, quantization="none")), atol=0.02)


@pytest.mark.parametrize("scheme", [*SCHEMES, "bfloat16", "float16", "float32"])
def test_rows_of_any_scheme_are_centred_scaled_and_packed_as_they_are(scheme):
    matrix = Stored("m", 64, 512, scheme, RandomRows().reader("m", 512, scheme, deviation=0.02))
    values = matrix.floats()
    assert 0.01 < values.std() < 0.04
    assert abs(values.mean()) < 0.002
    np.testing.assert_array_equal(matrix.floats(np.array([9, 3])), values[[9, 3]])
    assert np.linalg.matrix_rank(values) > 60
    backend = CpuBackend("none", 1, instruction_sets()[0])
    backend.matrix(Linear([matrix]))
    assert not backend.precisions.notices()


NVFP4 = {"num_bits": 4, "type": "float", "group_size": 16}
MIXED = {
    "a": {"weights": {"num_bits": 8, "type": "float"}, "targets": ["model.language_model.layers.0.self_attn.q_proj"]},
    "b": {"weights": NVFP4, "targets": ["lm_head", "re:.*down_proj"]},
}


@pytest.mark.parametrize(
    ("quantization", "origins"),
    [
        ({"quant_method": "awq", "bits": 4}, ["AWQ", "AWQ", "AWQ", "", ""]),
        ({"quant_method": "fp8", "modules_to_not_convert": ["self_attn"]}, ["", "FP8", "FP8", "", ""]),
        ({"quantized_layers": {"model.layers.0.mlp.experts": {"quant_algo": "NVFP4"}}}, ["", "", "NVFP4", "", ""]),
        ({"quant_method": "mxfp4"}, ["", "", "MXFP4", "", ""]),
        ({"quant_method": "modelopt", "config_groups": MIXED}, ["FP8", "NVFP4", "NVFP4", "", "NVFP4"]),
        (
            {"config_groups": {"a": {"weights": NVFP4, "targets": ["Linear"]}}, "ignore": ["*.layers.0.self_attn*"]},
            ["", "NVFP4", "NVFP4", "", ""],
        ),
    ],
)
def test_each_matrix_has_the_form_that_the_config_declares(quantization, origins):
    form_of = DeclaredForms(Config(LLAMA | {"quantization_config": quantization}, ""))
    modules = ["self_attn.q_proj", "mlp.down_proj", "mlp.experts.down_proj", "mlp.gate"]
    modules = [*(f"model.layers.0.{module}" for module in modules), "lm_head"]
    assert [form_of(module).origin for module in modules] == origins


def test_random_weights_leave_the_real_ones_caches_alone(tiny, tmp_path):
    packed = packed_files()
    with contextlib.closing(dummy(tiny, kv_disk_path=tmp_path)) as llm:
        random = logprobs(llm)
    assert packed_files() == packed
    for load_format, disk_tokens in (("auto", 0), ("dummy", 32)):
        with contextlib.closing(dummy(tiny, kv_disk_path=tmp_path, load_format=load_format)) as llm:
            assert llm.generate(PROMPT, PARAMS)[0].timeline.disk_tokens == disk_tokens
            assert (logprobs(llm) == random) == (load_format == "dummy")


@pytest.mark.slow
def test_no_weight_is_downloaded_and_a_gguf_file_keeps_its_types(tmp_path, serve):
    folder = checkpoints.save(tmp_path / "model", intermediate_size=128)
    ggufs.write(folder, folder / "tiny-Q8_0.gguf", ggufs.TYPES.Q8_0)
    real_bytes = LLM(folder / "tiny-Q8_0.gguf", threads=1, weight_cache=False)._model.weight_bytes
    assert dummy(folder / "tiny-Q8_0.gguf")._model.weight_bytes == real_bytes
    with Hub() as hub:
        hub.publish("org/tiny", folder)
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hub")}
        for model in ("org/tiny", "org/tiny:Q8_0"):
            assert serve("--load-format", "dummy", model=model, env=env).complete("a", max_tokens=2).status == 200
        assert not [file for file in hub.downloaded if file.endswith((".gguf", ".safetensors"))]


@pytest.mark.slow
def test_replies_and_reports_say_that_the_weights_are_random(config_file, serve, gateway, lab):
    server = serve("--load-format", "dummy", "--served-model-name", "m", model=config_file())
    assert "Weights: RANDOM" in server.stderr
    for endpoint in (server, gateway(server)):
        assert endpoint.request("/v1/models").json["data"][0]["random_weights"]
        body = {"model": "m", "messages": HELLO, "max_tokens": 2}
        assert endpoint.request(MESSAGES, body).headers["X-Tokenmill-Weights"] == "random"
    assert server.complete("a", max_tokens=1).json["system_fingerprint"].endswith("-random_weights")

    load = "--requests 2 --input-tokens 40 --output-tokens 4"
    bench = lab.bench(server, load)
    suite = lab.write("suite.yaml", "max_tokens: 4\ncases:\n- {id: a, prompt: b, expect: {exact: c}}")
    compared = lab.result("compare", bench["record"], bench["record"])
    diagnosed = [lab.result("diagnose", bench["record"]), lab.result("diagnose", server.url, "--duration", 0.1)]
    for found in (bench, lab.result("eval", server.url, suite, "--repeats", 1), compared, *diagnosed):
        assert "had random weights" in found["printed"].split("\n")[0]
        assert found["random_weights"]
    assert "had random weights" in lab.run("report", bench["record"], "--csv", "rows.csv")
    rows = csv.DictReader((lab.folder / "rows.csv").read_text().splitlines())
    assert {row["random_weights"] for row in rows} == {"True"}
    assert "had random weights" in (lab.folder / "report.html").read_text()

    real_server = serve()
    assert "X-Tokenmill-Weights" not in real_server.complete("a", max_tokens=1).headers
    assert not lab.bench(real_server, load)["random_weights"]


def test_overrides_reach_the_language_model_and_cut_what_describes_layers():
    text = {
        "num_hidden_layers": 6,
        "layer_types": list("abcdef"),
        "per_layer_config": {"2": {}, "5": {}},
        "num_kv_shared_layers": 3,
        "unknown": 1,
        "rope_parameters": {"rope_theta": 1, "rope_type": "default"},
    }
    changes = {"num_hidden_layers": 4, "rope_parameters": {"rope_theta": 2}, "unknown": None}
    expected = {
        "num_hidden_layers": 4,
        "layer_types": list("abcd"),
        "per_layer_config": {"2": {}},
        "num_kv_shared_layers": 1,
        "rope_parameters": {"rope_theta": 2, "rope_type": "default"},
    }
    assert overridden(text, changes) == expected
    for overrides in (changes, {"text_config": changes}):
        assert overridden({"model_type": "x", "text_config": text}, overrides) == {
            "model_type": "x",
            "text_config": expected,
        }


def test_overrides_change_the_model_and_its_fingerprint(tiny):
    plain = LLM(tiny, threads=1)
    changed = LLM(tiny, threads=1, hf_overrides={"rms_norm_eps": 0.5})
    assert logprobs(changed) != logprobs(plain)
    assert changed._model.engine_config.fingerprint != plain._model.engine_config.fingerprint
    assert dummy(tiny, hf_overrides='{"num_hidden_layers": 1}')._model.model_spec.num_layers == 1
    with pytest.raises(CheckpointError, match=r"layers\.1\..* has no place in the model"):
        LLM(tiny, hf_overrides={"num_hidden_layers": 1})


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"hf_overrides": "[1]"}, SettingsError, "should be a JSON object"),
        ({"hf_overrides": "{num: 1}"}, SettingsError, "should be a JSON object"),
        ({"hf_overrides": {"vision_config": {}}}, SettingsError, "cannot change vision_config"),
        (
            {"hf_overrides": {"num_hidden_layers": "few"}},
            CheckpointError,
            "--hf-overrides: num_hidden_layers should be",
        ),
        ({"hf_overrides": {"vocab_size": 100}}, CheckpointError, "no tokenizer needs 258"),
        ({"simulate": True}, SettingsError, "give only one"),
    ],
)
def test_bad_settings_are_refused_by_name(config_file, settings, error, message):
    with pytest.raises(error, match=message):
        dummy(config_file(), **settings)
