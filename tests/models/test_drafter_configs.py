"""A drafter's config is read as its trainer meant it, and one that cannot serve this target is refused."""

import json
from dataclasses import replace

import pytest
from support.plans import DATA, needs_data

from tokenmill import CheckpointError
from tokenmill.checkpoint.folder import Folder
from tokenmill.json_config import Config
from tokenmill.kv.layout import CacheConfig
from tokenmill.kv.spec import BLOCK_SIZE
from tokenmill.models.drafters import read_drafter_spec
from tokenmill.models.families import read_spec

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 400,
    "max_position_embeddings": 512,
}
LLAMA = SIZES | {"model_type": "llama", "num_hidden_layers": 12}
GEMMA = SIZES | {
    "model_type": "gemma4_text",
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 0,
}
EAGLE3 = LLAMA | {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1}
OPTIONS = {"mask_token_id": 7, "target_layer_ids": [1, 9]}
DFLASH = LLAMA | {"architectures": ["DFlashDraftModel"], "num_hidden_layers": 2, "dflash_config": OPTIONS}
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 1e4}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}


def speculators(method, layers=None, **keys):
    return keys | {
        "speculators_model_type": method,
        "speculators_config": {"verifier": {"name_or_path": "some/target"}},
        "transformer_layer_config": LLAMA | {"num_hidden_layers": 2} | (layers or {}),
        "aux_hidden_state_layer_ids": [2, 10],
        "mask_token_id": 7,
    }


def dflash(**options):
    return DFLASH | {"dflash_config": OPTIONS | options}


def assistant(keys=None, **text_keys):
    layers = {"num_hidden_layers": 2, "layer_types": GEMMA["layer_types"][:2], "hidden_size": 32}
    config = {"model_type": "gemma4_assistant", "backbone_hidden_size": 64, "text_config": GEMMA | layers | text_keys}
    return config | (keys or {})


@pytest.fixture
def read(tmp_path):
    def read(config, target=LLAMA):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return read_drafter_spec(Folder(tmp_path), read_spec(Config(target, "")))

    return read


def test_a_model_that_stands_alone_is_no_drafter(read):
    assert read(LLAMA | {"architectures": ["LlamaForCausalLM"]}) is None


@pytest.mark.parametrize(
    ("config", "layers"),
    [
        (EAGLE3, (2, 6, 9)),
        (EAGLE3 | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": 100}, (2, 6, 9)),
        (EAGLE3 | {"eagle_aux_hidden_state_layer_ids": [1, 5, 12]}, (1, 5, 12)),
        (EAGLE3 | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 5, 8]}}, (2, 6, 9)),
        (EAGLE3 | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [8, 10, 12]}}, (8, 10, 12)),
        (DFLASH, (2, 10)),
        (speculators("dflash"), (2, 10)),
    ],
)
def test_layers_are_counted_as_each_layout_counts_them(read, config, layers):
    assert read(config).target_layers == layers


@pytest.mark.parametrize(
    ("config", "windows", "causal"),
    [
        (DFLASH | {"sliding_window": 9}, [None, None], (False, False)),
        (DFLASH | MIXED, [9, None], (True, False)),
        (DFLASH | MIXED | {"is_causal": False}, [9, None], (False, False)),
        (dflash(causal=True), [None, None], (True, True)),
        (dflash(use_swa=True, swa_window_size=5), [5, 5], (False, False)),
        (speculators("dflash", MIXED), [9, None], (False, False)),
        (speculators("dflash", MIXED, sliding_window_non_causal=False), [9, None], (True, False)),
    ],
)
def test_which_dflash_layers_have_windows_and_are_causal(read, config, windows, causal):
    spec = read(config)
    assert [attention.sliding_window for attention in spec.model.attentions] == windows
    assert spec.causal == causal


def test_a_windows_blocks_are_kept_for_the_tokens_that_eagle3_has_yet_to_store(read):
    drafter = read(speculators("eagle3", MIXED))
    target = replace(read_spec(Config(LLAMA, "")), drafter=drafter)
    group = CacheConfig.of(target.cache_specs, 512).windowed
    for end in range(BLOCK_SIZE * 2, 100):
        oldest_waiting = (end - 1) // BLOCK_SIZE * BLOCK_SIZE
        assert group.first_block(end) * BLOCK_SIZE <= oldest_waiting + 1 - MIXED["sliding_window"]


def test_an_assistant_reads_the_last_layers_that_have_kv(read):
    assert [attention.kv_source_layer for attention in read(assistant(), GEMMA).model.attentions] == [2, 3]


@pytest.mark.parametrize(
    ("config", "target", "differences"),
    [
        (
            EAGLE3 | {"hidden_size": 128, "vocab_size": 1000},
            LLAMA,
            "hidden size is 128 in the drafter and 64 in the model; the vocabulary's size is 1,000 .* and 400",
        ),
        (speculators("eagle3", target_hidden_size=32), LLAMA, "is 32 in the drafter .* trained for some/target"),
        (EAGLE3, LLAMA | {"num_hidden_layers": 2}, "layers 2, 1, -1, and the model has 2 layers"),
        (DFLASH | {"num_target_layers": 64}, LLAMA, "number of layers is 64 in the drafter and 12"),
        (dflash(target_layer_ids=[1, 12]), LLAMA, "layers 2, 13, and the model has 12"),
        (assistant(), LLAMA, "KV of a Gemma 4, and the model is a llama"),
        (assistant({"backbone_hidden_size": 96}), GEMMA, "hidden size is 96 in the drafter and 64"),
        (assistant(num_key_value_heads=1), GEMMA, "KV heads for sliding_attention is 1 in the drafter and 2"),
        (assistant(global_head_dim=64), GEMMA, "head size for full_attention is 64 in the drafter and 512"),
        (assistant(sliding_window=9), GEMMA, "window is 9 in the drafter and 512"),
        (
            assistant(),
            GEMMA | {"layer_types": ["full_attention"] * 6},
            "sliding_attention layer, and the model has none",
        ),
        (
            assistant(rope_parameters={"sliding_attention": PLAIN_ROPE, "full_attention": PLAIN_ROPE}),
            GEMMA,
            r"model's: rope_parameters differ for full_attention\.",
        ),
    ],
)
def test_a_drafter_of_another_model_is_refused_with_what_differs(read, config, target, differences):
    with pytest.raises(CheckpointError, match=differences):
        read(config, target)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (DFLASH | {"architectures": ["Qwen3DSparkModel"]}, "kind DSpark; supported: EAGLE-3, DFlash, Gemma 4"),
        (dflash(projector_type="dspark"), "kind DSpark"),
        (speculators("dflash2"), "kind DFlash2"),
        (speculators("peagle"), "kind P-EAGLE"),
        (speculators("eagle"), "kind EAGLE-1 or EAGLE-2"),
        (speculators("novel"), "kind novel"),
        (EAGLE3 | {"architectures": ["Eagle3DeepseekV2ForCausalLM"]}, "kind latent-attention EAGLE-3"),
        ({"model_type": "medusa"}, "kind Medusa"),
        ({"model_type": "mlp_speculator"}, "kind MLP speculator"),
        (EAGLE3 | {"eagle_config": {"parallel_draft_step": 4}}, "P-EAGLE"),
        (dflash(conv_kernel_size=2), "conv_kernel_size asks for a variant"),
        (dflash(attention_mode="mla"), "attention_mode asks for a variant"),
        (DFLASH | {"is_neox_style": False}, "is_neox_style is false"),
        (DFLASH | {"rope_is_neox_style": False}, "rope_is_neox_style is false"),
        (dflash(use_swa=True), "sliding_window is missing"),
        (dflash(mask_token_id=400), "mask_token_id is 400, outside"),
        (dflash(mask_token_id=None), "mask_token_id is missing"),
        (dflash(target_layer_ids=None), "target_layer_ids is missing"),
        (dflash(target_layer_ids=["1"]), "should be a list of whole numbers"),
        (DFLASH | {"block_size": 1}, "block_size is out of range"),
        (EAGLE3 | {"draft_vocab_size": 401}, "draft_vocab_size is 401"),
        (speculators("eagle3", {"model_type": "gpt2"}), "model_type is 'gpt2'"),
        ({"speculators_model_type": "eagle3"}, "transformer_layer_config is missing"),
        (assistant(enable_moe_block=True), "enable_moe_block is set"),
        (assistant({"use_ordered_embeddings": True}), "num_centroids is 2048, which does not divide"),
        (assistant({"use_ordered_embeddings": True, "num_centroids": 10}), "top_k is 32, but there are 10"),
    ],
)
def test_other_kinds_and_bad_keys_are_refused_by_name(read, config, named):
    target = GEMMA if "text_config" in config else LLAMA
    with pytest.raises(CheckpointError, match=named):
        read(config, target)


@needs_data
def test_published_configs(read):
    def published(name):
        return json.loads((DATA / "configs" / f"{name}.json").read_text())

    eagle3 = read(published("drafters/qwen3-8b-eagle3"), published("Qwen--Qwen3-8B"))
    assert (eagle3.target_layers, eagle3.draft_vocab_size) == ((2, 18, 33), 32_000)
    target = published("Qwen--Qwen3.5-27B")
    spec = read(published("drafters/qwen3.6-27b-dflash"), target)
    assert (spec.target_layers, spec.lookahead_tokens) == ((2, 17, 32, 47, 62), 15)
    assert spec.causal == (True, True, True, True, False)
    with pytest.raises(CheckpointError, match="kind DSpark"):
        read(published("drafters/qwen3.6-27b-dspark"), target)
    with pytest.raises(CheckpointError, match="hidden size is 4,096 in the drafter and 5,120 in the model"):
        read(published("drafters/qwen3-8b-eagle3"), target)
