"""Every family, on the reference and on each build of the kernels, against transformers."""

import json

import numpy as np
import pytest
import torch
from support import checkpoints
from support.programs import TOLERANCE, assert_logits, model_logits, random_tokens

from tokenmill.backends.cpu import CpuBackend, instruction_sets
from tokenmill.backends.reference import ReferenceBackend

TOKENS = random_tokens(150)

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {**LLAMA3, "original_max_position_embeddings": 64},
    "yarn": {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64},
    "yarn-tuned": {
        "rope_type": "yarn",
        "factor": 16.0,
        "original_max_position_embeddings": 64,
        "beta_fast": 8.0,
        "mscale": 1.0,
        "mscale_all_dim": 0.5,
        "truncate": False,
    },
}


def assert_matches(folder, expected, tokens=TOKENS):
    for backend in [ReferenceBackend(), *(CpuBackend("none", 2, isa) for isa in instruction_sets())]:
        assert_logits(model_logits(backend, folder, tokens, chunk_size=64), expected, folder)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *checkpoints.FAMILIES.items(),
        ("llama", {"attention_bias": True, "mlp_bias": True, "dtype": torch.float16}),
        ("llama", {"hidden_size": 72, "head_dim": 32, "num_key_value_heads": 1, "dtype": torch.float32}),
        ("llama", {"shard_size": "40KB"}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"tie_word_embeddings": True}),
        (
            "qwen3_moe",
            {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "mlp_only_layers": [0]},
        ),
        ("gpt_oss", {"num_local_experts": 3, "num_experts_per_tok": 3, "swiglu_limit": 0.5}),
        ("gemma3_text", {"query_pre_attn_scalar": 40, "layer_types": ["full_attention", "sliding_attention"]}),
        ("smollm3", {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 30, "pad_token_id": 0}),
        ("qwen3", {"attention_bias": True, "rms_norm_eps": 0.01}),
    ],
    ids=str,
)
def test_logits_match_transformers(tmp_path, family, options):
    folder = checkpoints.save(tmp_path, family, **options)
    assert_matches(folder, checkpoints.expected_logits(folder, TOKENS))


@pytest.mark.parametrize("scaling", SCALINGS)
def test_rope_scaling_holds_beyond_the_original_length_in_both_layouts(tmp_path, scaling):
    folder = checkpoints.save(tmp_path, rope_parameters={**SCALINGS[scaling], "rope_theta": 500.0})
    expected = checkpoints.expected_logits(folder, TOKENS)
    assert_matches(folder, expected)

    config = folder / "config.json"
    checkpoints.edit_json(config, "rope_parameters", rope_scaling=SCALINGS[scaling], rope_theta=500.0)
    assert_matches(folder, expected)

    checkpoints.edit_json(config, rope_scaling=None)
    assert np.abs(model_logits(ReferenceBackend(), folder, TOKENS) - expected).max() > 20 * TOLERANCE


@pytest.mark.parametrize("length", [64, 150])
def test_longrope_on_part_of_a_head_follows_the_context(tmp_path, length):
    factors = {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.5, 2.0], "long_factor": [1.0, 2.0, 4.0, 6.0, 9.0, 16.0]}
    rope = {"rope_type": "longrope", "partial_rotary_factor": 0.75, **factors}
    folder = checkpoints.save(
        tmp_path, "phi3", pad_token_id=0, original_max_position_embeddings=64, rope_parameters=rope
    )
    assert_matches(folder, checkpoints.expected_logits(folder, TOKENS[:length]), TOKENS[:length])


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_gemma_with_a_vision_tower_loads_its_language_model_from_a_sparse_config(tmp_path, prefix):
    scaling = {"rope_type": "linear", "factor": 8.0}
    ropes = {"full_attention": scaling | {"rope_theta": 1e6}, "sliding_attention": {"rope_theta": 1e4}}
    options = checkpoints.FAMILIES["gemma3_text"] | {"tie_word_embeddings": True}
    ropes["sliding_attention"]["rope_type"] = "default"
    folder = checkpoints.save(tmp_path, "gemma3_text", rope_parameters=ropes, **options)
    expected = checkpoints.expected_logits(folder, TOKENS)

    def wrap(tensors):
        for name in list(tensors):
            tensors[name.replace("model.", prefix, 1)] = tensors.pop(name)
        tensors["vision_tower.vision_model.post_layernorm.weight"] = torch.ones(8)

    checkpoints.edit_tensors(folder, wrap)
    checkpoints.edit_json(config := folder / "config.json", "rope_parameters", "layer_types", "tie_word_embeddings")
    text = json.loads(config.read_text()) | {"rope_scaling": scaling}
    config.write_text(
        json.dumps({"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"], "text_config": text})
    )
    assert_matches(folder, expected)


def test_a_tied_model_may_store_a_duplicate_head(tmp_path):
    folder = checkpoints.save(tmp_path, tie_word_embeddings=True)
    expected = checkpoints.expected_logits(folder, TOKENS)
    checkpoints.edit_tensors(folder, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()}))
    assert_matches(folder, expected)


def test_a_real_head_is_used_even_if_the_config_says_tied(tiny, tmp_path):
    folder = checkpoints.copy(tiny, tmp_path)
    checkpoints.edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_matches(folder, checkpoints.expected_logits(tiny, TOKENS))


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize(("quantization", "tolerance"), [("int8", 0.05), ("int4", 0.4)])
def test_quantized_logits_stay_close(tiny, isa, quantization, tolerance):
    expected = model_logits(ReferenceBackend(), tiny, TOKENS)
    error = model_logits(CpuBackend(quantization, 2, isa), tiny, TOKENS) - expected
    assert np.linalg.norm(error) < tolerance * np.linalg.norm(expected)
