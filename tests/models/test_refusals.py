"""An unknown family, layer kind or config key is refused by name, before any weight is downloaded."""

import pytest
from support import checkpoints, ggufs
from support.config_keys import comparable
from support.hub import hub_in_process
from support.specs import model_spec

from tokenmill import LLM, CheckpointError
from tokenmill.json_config import Config
from tokenmill.models.families import FAMILIES, read_spec

SMALL = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 4, "vocab_size": 96, "max_position_embeddings": 64}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with hub_in_process(tmp_path, monkeypatch) as running:
        yield running


def downloaded_weights(hub):
    return [file for file in hub.downloaded if file.endswith((".safetensors", ".gguf"))]


def test_a_model_that_is_accepted_does_download(hub, tiny):
    hub.publish("org/model", tiny)
    LLM("org/model")
    assert downloaded_weights(hub) == ["model.safetensors"]


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"model_type": "lama"}, "model_type is 'lama'"),
        ({"model_type": "nemotron_h"}, "model_type is 'nemotron_h'"),
        (
            {"model_type": "smolvlm", "architectures": [], "text_config": {"model_type": "qwen2"}},
            "model_type is 'qwen2'",
        ),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types names 'linear_attention'"),
        ({"layer_types": ["full_attention", "conv"]}, "layer_types names 'conv'"),
        ({"model_type": "lfm2", "architectures": [], "layer_types": ["conv", "mamba"]}, "layer_types names 'mamba'"),
        ({"model_type": "lfm2", "architectures": [], "full_attn_idxs": []}, "full_attn_idxs leaves no attention"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"per_layer_config": {"1": {"head_dim": 32}}}, "per_layer_config is set"),
        ({"num_kv_shared_layers": 1}, "num_kv_shared_layers is set"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type is 'dynamic'"),
        ({"attention_temperature": 2.0}, "attention_temperature is not a key that the engine knows"),
        ({"use_rope": False}, "use_rope is not a key"),
        ({"rms_norm_esp": 0.1}, "Did you mean rms_norm_eps"),
        ({"rope_parameters": {"rope_type": "default", "alpha": 2.0}}, "rope_parameters.alpha is not a key"),
        ({"model_type": "smolvlm", "architectures": [], "text_config": SMALL | {"gain": 2}}, "text_config.gain is not"),
        ({"model_type": "smolvlm", "architectures": [], "text_config": SMALL, "gain": 2}, "gain is not a key"),
    ],
)
def test_a_config_is_refused(hub, tiny, tmp_path, values, named):
    folder = checkpoints.copy(tiny, tmp_path)
    checkpoints.edit_json(folder / "config.json", **values)
    hub.publish("org/model", folder)
    with pytest.raises(CheckpointError, match=named):
        LLM("org/model")
    assert "config.json" in hub.downloaded
    assert downloaded_weights(hub) == []


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda out: out.add_string("general.architecture", "nemotron_h"), "architecture is 'nemotron_h'"),
        (lambda out: out.add_ssm_conv_kernel(4), "llama.ssm.conv_kernel is set"),
        (lambda out: out.add_head_count_kv([2, 0]), "llama.attention.head_count_kv differs between layers"),
    ],
)
def test_gguf_metadata_is_refused(hub, tiny, tmp_path, edit, named):
    folder = tmp_path / "files"
    folder.mkdir()
    ggufs.write(tiny, folder / "model-F32.gguf", edit=edit)
    hub.publish("org/model", folder)
    with pytest.raises(CheckpointError, match=named):
        LLM("org/model:F32")
    assert downloaded_weights(hub) == []


@pytest.mark.parametrize("model_type", [name for name, family in FAMILIES.items() if not family.is_served])
def test_a_family_that_is_only_sized_is_refused_before_its_keys_are_read(model_type):
    with pytest.raises(CheckpointError, match=f"model_type is '{model_type}'; supported: .*tokenmill gateway"):
        read_spec(Config({"model_type": model_type}, "config.json: "))


def test_lfm2s_width_rule_cannot_leave_an_empty_mlp():
    with pytest.raises(CheckpointError, match="block_ffn_dim_multiplier gives an MLP that is 0 wide"):
        model_spec(2, 64, 96, 4, 2, 16, 400, "lfm2", block_ffn_dim_multiplier=0.001)


@pytest.mark.parametrize(
    "values",
    [
        {"gain": None},
        {"_name_or_path": "org/base", "unsloth_fixed": True, "unsloth_version": "2026.1", "torch_dtype": "bfloat16"},
        {"gradient_checkpointing": True, "neftune_noise_alpha": 5, "router_z_loss_coef": 0.1, "init_method": "mup"},
        {"do_sample": True, "temperature": 0.6, "sep_token_id": 3, "transformers.js_config": {"dtype": "q4"}},
        {"is_llama_config": True, "rope_interleaved": False, "conv_L_cache": 3},
    ],
)
def test_a_key_without_effect_is_accepted(values):
    assert comparable(read_spec(Config(SMALL | values, ""))) == comparable(read_spec(Config(SMALL, "")))
