"""Each key of Gemma 4's config and GGUF metadata: we compute what transformers does, or refuse it by name."""

import copy
import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support import checkpoints, gemma_checkpoints
from support.config_keys import WITHOUT_EFFECT, comparable
from support.plans import DATA, needs_data
from support.programs import assert_logits, model_logits, random_tokens

from tokenmill import CheckpointError
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.checkpoint.gguf.config import model_config
from tokenmill.checkpoint.weights import Entry
from tokenmill.json_config import Config
from tokenmill.models.families import read_spec, read_spec_for_sizing
from tokenmill.models.layers import check_runnable
from tokenmill.sizing.anatomy import Anatomy

TOKENS = random_tokens(40)
WINDOW, FULL = "sliding_attention", "full_attention"
EVERYTHING = gemma_checkpoints.FAMILIES["gemma4"]
SIZES = {"vocab_size": 400, "hidden_size": 64, "intermediate_size": 112, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "vocab_size_per_layer_input": 400}
ROPES = EVERYTHING["rope_parameters"]

# Beside these, test_gemma4.py has each released size. A case changes several keys, to save building models.
HONOURED = {
    "sizes": {
        "vocab_size": 333,
        "hidden_size": 72,
        "intermediate_size": 40,
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "num_global_key_value_heads": 2,
        "max_position_embeddings": len(TOKENS),
        "hidden_size_per_layer_input": 24,
        "pad_token_id": TOKENS[3],
    },
    "switches": {
        "attention_bias": True,
        "tie_word_embeddings": False,
        "rms_norm_eps": 0.1,
        "final_logit_softcapping": None,
        "use_double_wide_mlp": False,
        "enable_moe_block": False,
    },
    "global KV heads need attention_k_eq_v": {"attention_k_eq_v": False},
    "default pattern and RoPE": {"layer_types": None, "num_hidden_layers": 9, "rope_parameters": None},
    "per_layer_config": {"per_layer_config": {index: {"head_dim": 48} for index in (0, 2, 4)}},
    "other RoPEs": {
        "rope_parameters": {
            WINDOW: {"rope_type": "linear", "factor": 4.0, "rope_theta": 50.0},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.3, "factor": 2.0, "rope_theta": 90.0},
        }
    },
}
REFUSED = [
    ({"hidden_activation": "relu"}, "hidden_activation is 'relu'"),
    ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention lets text look ahead"),
    ({"use_bidirectional_attention": True}, "use_bidirectional_attention lets text look ahead"),
    ({"is_causal": False}, "is_causal asks for a decoder that looks ahead"),
    ({"architectures": ["Gemma4AssistantForCausalLM"]}, "architectures names Gemma4AssistantForCausalLM"),
    ({"global_head_dim": 1024}, "head_dim is 1024 in layer 1"),
    ({"num_global_key_value_heads": 3}, "num_global_key_value_heads is 3, which does not divide 4 heads"),
    ({"per_layer_config": {"1": {"sliding_window": 8}}}, "per_layer_config sets sliding_window"),
    ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config sets rms_norm_eps"),
    ({"per_layer_config": {"6": {"head_dim": 64}}}, "per_layer_config.6 is not the number of one of 6 layers"),
    ({"vocab_size_per_layer_input": 300}, "vocab_size_per_layer_input differs from vocab_size"),
    ({"num_kv_shared_layers": 5}, "num_kv_shared_layers leaves no full_attention layer with KV for layer 1"),
    ({"num_kv_shared_layers": 9}, "num_kv_shared_layers leaves no sliding_attention layer with KV for layer 0"),
    # transformers derives it, and reads none from a config.
    ({"kv_sharing_modes": [None] * 6}, "kv_sharing_modes is not a key that the engine knows"),
    ({"top_k_experts": 9}, "top_k_experts is 9, but there are only 8"),
    ({"num_experts": None}, "num_experts is missing"),
    ({"sliding_window": None}, "layer_types names sliding_attention, but the model has no sliding window"),
    ({"sliding_window": None, "layer_types": None}, "sliding_window is missing"),
    ({"final_logit_softcapping": 0}, "final_logit_softcapping should be above zero"),
    ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "rope_scaling is set, but Gemma 4 has a RoPE for each"),
    ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is set, but Gemma 4 has a RoPE for each"),
    ({"rope_parameters": {FULL: ROPES[FULL]}}, "rope_parameters.sliding_attention.rope_type is missing"),
    ({"rope_parameters": ROPES | {FULL: {"rope_type": "yarn"}}}, "rope_parameters.full_attention.rope_type is 'yarn'"),
    ({"rope_parameters": ROPES | {FULL: ROPES[FULL] | {"rope_type": "default"}}}, "partial_rotary_factor is 0.25"),
    ({"rope_parameters": ROPES | {FULL: ROPES[FULL] | {"partial_rotary_factor": 2}}}, "more than the whole head"),
]


def read(values):
    return read_spec(Config(values, "config.json: "))


def text_config(**changes):
    return {"model_type": "gemma4_text"} | SIZES | EVERYTHING | changes


@pytest.mark.parametrize("model_type", ["gemma4_text", "gemma4_unified_text"])
def test_every_key_of_transformers_config_has_a_case(model_type):
    fields = {field.name for field in dataclasses.fields(transformers.CONFIG_MAPPING[model_type])}
    general = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    tried = {*EVERYTHING, *(key for changes in HONOURED.values() for key in changes)}
    tried |= {key for changes, _ in REFUSED for key in changes}
    assert {key for key in fields - general - tried if not WITHOUT_EFFECT.fullmatch(key)} == set()


@pytest.mark.slow
@pytest.mark.parametrize("case", HONOURED)
def test_a_key_is_honoured(tmp_path, case):
    folder = checkpoints.save(tmp_path, "gemma4", **EVERYTHING | HONOURED[case])
    expected = checkpoints.expected_logits(folder, TOKENS)
    assert_logits(model_logits(ReferenceBackend(), folder, TOKENS), expected, folder)


@pytest.mark.parametrize(("changes", "reason"), REFUSED, ids=[reason for _, reason in REFUSED])
def test_a_key_is_refused_by_name(changes, reason):
    with pytest.raises(CheckpointError, match=reason):
        read(text_config(**changes))


@pytest.mark.parametrize("model_type", ["gemma4_text", "gemma4_unified_text"])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"num_hidden_layers": 8},
        {"num_hidden_layers": 2, "layer_types": [FULL, WINDOW]},
        {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "global_head_dim": 128},
        {"per_layer_config": {"5": {"head_dim": 64}}, "global_head_dim": 128},
        {"per_layer_config": None, "use_bidirectional_attention": None},
    ],
    ids=str,
)
def test_a_config_means_the_same_once_transformers_has_filled_it_in(model_type, changes):
    values = {"model_type": model_type, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 6} | changes
    filled = transformers.AutoConfig.for_model(**copy.deepcopy(values))
    model = read(values)
    assert [layer.mixer.head_size for layer in model.layers] == [each.head_dim for each in filled.per_layer_config]
    # transformers writes no per_layer_config if there is none, and would then read that as the default.
    saved = {"per_layer_config": None} | json.loads(filled.to_json_string(use_diff=False))
    assert comparable(model) == comparable(read(saved))


def test_only_window_layers_let_an_image_see_ahead_and_only_if_the_config_says_so():
    def bidirectional(**changes):
        return [layer.mixer.bidirectional_images for layer in read(text_config(**changes)).layers]

    assert bidirectional() == [True, False] * 3
    assert bidirectional(use_bidirectional_attention=None) == [False] * 6


def released(num_layers, interval, **values):
    layer_types = [WINDOW if (index + 1) % interval else FULL for index in range(num_layers)]
    return {"model_type": "gemma4_text", "num_hidden_layers": num_layers, "layer_types": layer_types} | values


E2B = released(35, 5, hidden_size=1536, intermediate_size=6144, num_key_value_heads=1, num_kv_shared_layers=20)
E2B["use_double_wide_mlp"] = True
E4B = released(42, 6, hidden_size=2560, intermediate_size=10_240, num_key_value_heads=2, num_kv_shared_layers=18)
TWELVE_B = released(48, 6, hidden_size=3840, intermediate_size=15_360, num_attention_heads=16, num_key_value_heads=8)
TWELVE_B |= {"model_type": "gemma4_unified_text", "attention_k_eq_v": True, "num_global_key_value_heads": 1}


def assert_sized_as_in_transformers(values):
    check_runnable(read(values))
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**copy.deepcopy(values)).get_text_config()
        parameters = list(transformers.AutoModelForCausalLM.from_config(config).parameters())
    anatomy = Anatomy.of(read_spec_for_sizing(Config(values, "")))
    in_matrices = sum(each.numel() for each in parameters if each.ndim > 1)
    assert anatomy.num_parameters - anatomy.num_vision_parameters == in_matrices


@pytest.mark.parametrize(("values", "sources"), [(E2B, {13, 14}), (E4B, {22, 23}), (TWELVE_B, set())])
def test_the_smaller_released_sizes(values, sources):
    assert_sized_as_in_transformers(values)
    assert {layer.mixer.kv_source_layer for layer in read(values).layers} == {None, *sources}


@needs_data
@pytest.mark.parametrize("name", ["google--gemma-4-26B-A4B", "nvidia--Gemma-4-31B-IT-NVFP4"])
def test_the_published_configs(name):
    assert_sized_as_in_transformers(json.loads((DATA / "configs" / f"{name}.json").read_text()))


E2B_METADATA = {
    "block_count": 35,
    "context_length": 131_072,
    "embedding_length": 1536,
    "feed_forward_length": [6144] * 15 + [12_288] * 20,
    "embedding_length_per_layer_input": 256,
    "attention.head_count": 8,
    "attention.head_count_kv": 1,
    "attention.key_length": 512,
    "attention.value_length": 512,
    "attention.key_length_swa": 256,
    "attention.value_length_swa": 256,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "attention.shared_kv_layers": 20,
    "attention.sliding_window": 512,
    "attention.sliding_window_pattern": [True, True, True, True, False] * 7,
    "final_logit_softcapping": 30.0,
    "rope.freq_base": 1e6,
    "rope.freq_base_swa": 1e4,
    "rope.dimension_count": 512,
    "rope.dimension_count_swa": 256,
}
E2B_FACTORS = np.repeat(np.float32([1, 1e30]), [64, 192]).tolist()


def read_metadata(changes, factors=E2B_FACTORS):
    values = {f"gemma4.{key}": value for key, value in (E2B_METADATA | changes).items()}
    file = Config({"general.architecture": "gemma4"} | values, "model.gguf: ")
    names = ["token_embd.weight", "blk.4.attn_v.weight"] + ["rope_freqs.weight"] * bool(factors)
    entries = {name: Entry(name, Path(), "F32", (262_144, 1536), 0, 0) for name in names}
    return read_spec(Config(model_config(file, entries, lambda _: factors), "model.gguf: "))


def test_gguf_metadata_describes_the_same_model_as_the_config():
    assert comparable(read_metadata({})) == comparable(read(E2B | {"final_logit_softcapping": 30.0}))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.value_length", 256),
        ("attention.value_length_swa", 512),
        ("attention.key_length_swa", None),
        ("attention.head_count_kv", [1] * 34),
        ("attention.head_count_kv", [0] * 35),
        ("attention.sliding_window_pattern", None),
        ("attention.sliding_window_pattern", [True] * 35),
        ("attention.scale", 0.5),
        ("attn_logit_softcapping", 50.0),
        ("feed_forward_length", [6144] * 34 + [12_288]),
        ("rope.dimension_count", 128),
        ("rope.dimension_count_swa", 128),
        ("rope.scaling.factor", 2.0),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_gguf_key_is_refused_by_name(key, value):
    with pytest.raises(CheckpointError, match=f"gemma4.{key} "):
        read_metadata({key: value})


@pytest.mark.parametrize("factors", [[], E2B_FACTORS[:128], E2B_FACTORS[::-1], [1.0] * 64 + [2.0] * 192], ids=len)
def test_rope_freqs_must_describe_proportional_rope(factors):
    with pytest.raises(CheckpointError, match="rope_freqs is not a tensor that describes proportional RoPE"):
        read_metadata({}, factors)
