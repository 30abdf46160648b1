"""Every family, on the reference and on each build of the kernels, against transformers."""

import numpy as np
import pytest
import torch
from support import checkpoints
from support.programs import model_logits, random_tokens

from tokenmill.backends.cpu import CpuBackend, instruction_sets
from tokenmill.backends.reference import ReferenceBackend

TOKENS = random_tokens(150)
# transformers keeps keys and values in float32, and we in float16.
TOLERANCE = 0.02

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


def assert_matches(folder, expected):
    for backend in [ReferenceBackend(), *(CpuBackend("none", 2, isa) for isa in instruction_sets())]:
        np.testing.assert_allclose(model_logits(backend, folder, TOKENS, chunk_size=64), expected, atol=TOLERANCE)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "dtype": torch.float16}),
        ("llama", {"hidden_size": 72, "head_dim": 32, "num_key_value_heads": 1, "dtype": torch.float32}),
        ("llama", {"shard_size": "40KB"}),
        ("mistral", {"sliding_window": None}),
        ("mistral", {"sliding_window": 40}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}),
        ("qwen3", {"head_dim": 32}),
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
