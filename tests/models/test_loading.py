"""A checkpoint that is damaged or unsupported fails at start, and the error names the culprit."""

import pytest
import torch
from support import checkpoints
from support.servers import refusal

from tokenmill import LLM, CheckpointError

DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture
def folder(tiny, tmp_path):
    return checkpoints.copy(tiny, tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json", "generation_config.json"])
def test_a_truncated_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(CheckpointError, match=name):
        LLM(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    with pytest.raises(CheckpointError, match=name):
        LLM(folder)


def test_a_missing_shard_is_named(tmp_path):
    shard = sorted(checkpoints.save(tmp_path, shard_size="40KB").glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(CheckpointError, match=shard.name):
        LLM(tmp_path)


def test_an_index_cannot_point_outside_its_folder(folder):
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    with pytest.raises(CheckpointError, match="weight_map"):
        LLM(folder)


def test_pickled_weights_are_never_loaded(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="Pickled weights are never loaded"):
        LLM(folder)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda t: t.pop("lm_head.weight"), "lm_head.weight is missing"),
        (lambda t: t.pop(f"{DOWN}.weight"), f"{DOWN}.weight is missing"),
        (lambda t: t.update({f"{DOWN}.weight": torch.zeros(64, 64)}), rf"{DOWN}.weight is \(64, 64\)"),
        (lambda t: t.update({f"{DOWN}.weight": torch.zeros(64, 112, dtype=torch.int8)}), f"{DOWN}.weight is I8"),
        (lambda t: t.update({f"{DOWN}.bias": torch.zeros(64)}), f"{DOWN}.bias has no place"),
        (lambda t: t[f"{DOWN}.weight"][3].fill_(torch.nan), f"{DOWN} is damaged"),
        (lambda t: t["model.norm.weight"].fill_(torch.inf), "model.norm.weight is damaged"),
    ],
)
def test_a_bad_tensor_is_named(folder, edit, named):
    checkpoints.edit_tensors(folder, edit)
    with pytest.raises(CheckpointError, match=named):
        LLM(folder)


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"model_type": "mamba"}, "model_type is 'mamba'"),
        ({"architectures": ["LlamaForTokenClassification"]}, "architectures"),
        ({"rope_parameters": {"rope_type": "mrope"}}, "rope_parameters.rope_type is 'mrope'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling.type is 'dynamic'"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing"),
        ({"partial_rotary_factor": 0.2}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"hidden_size": "64"}, "hidden_size should be a whole number"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantization_config.quant_method"),
        ({"eos_token_id": [1, 400]}, "eos_token_id"),
    ],
)
def test_a_bad_config_key_is_named(folder, values, named):
    checkpoints.edit_json(folder / "config.json", **values)
    with pytest.raises(CheckpointError, match=f"config.json: {named}"):
        LLM(folder)


def test_remote_code_is_never_run(folder, serve, monkeypatch):
    for name in ("modeling.py", "msgspec.py"):
        (folder / name).write_text("raise SystemExit('the checkpoint ran its own code')")
    checkpoints.edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "modeling.Model"})
    monkeypatch.chdir(folder)
    assert serve(model=".").complete("hello", max_tokens=1).status == 200


def test_the_command_reports_a_fault_that_the_engine_finds(folder):
    checkpoints.edit_tensors(folder, lambda tensors: tensors.pop(f"{DOWN}.weight"))
    assert f"{DOWN}.weight is missing" in refusal(folder, "--port", 0)


def test_a_wrong_path_or_revision_is_explained(folder):
    with pytest.raises(CheckpointError, match="no folder"):
        LLM(folder / "nothing")
    with pytest.raises(CheckpointError, match="is only a config"):
        LLM(folder / "config.json")
    with pytest.raises(CheckpointError, match="is a file"):
        LLM(folder / "model.safetensors")
    with pytest.raises(CheckpointError, match="--revision"):
        LLM(folder, revision="main")
