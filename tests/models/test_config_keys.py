"""Each key of a decoder's config, switched on or left out: we compute what transformers does, or refuse it by name."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers
from support import qwen_checkpoints
from support.config_keys import comparable, keys_of, write_model
from support.programs import TOLERANCE, assert_logits, random_tokens, run_forward
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

from tokenmill import CheckpointError
from tokenmill.backends.cpu import CpuBackend, instruction_sets
from tokenmill.checkpoint import open_checkpoint
from tokenmill.json_config import Config
from tokenmill.kv.layout import CacheConfig
from tokenmill.models.decoder import Decoder
from tokenmill.models.families import SERVED_MODEL_TYPES, read_spec, read_spec_for_sizing
from tokenmill.sizing.anatomy import Anatomy

WINDOW, ORIGINAL = 20, 32
# Within the window, on either side of the original context, and well beyond both.
LENGTHS = (12, ORIGINAL, ORIGINAL + 1, 80)
TOKENS = random_tokens(max(LENGTHS), vocabulary=96)

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
}
# All are chosen unless a case is about that, so that rounding cannot break a near tie the other way.
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
DELTA_RULE = {
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
QWEN_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
BASES = {
    "qwen3_5_text": DELTA_RULE,
    "qwen3_5_moe_text": DELTA_RULE | QWEN_EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_next": DELTA_RULE | QWEN_EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_vl_moe_text": EXPERTS | {"moe_intermediate_size": 48},
    "mixtral": EXPERTS,
    "granitemoe": EXPERTS | {"attention_multiplier": 0.25},
    "granite": {"attention_multiplier": 0.25},
    "gpt_oss": EXPERTS,
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 32},
    "lfm2": {"full_attn_idxs": [1], "block_multiple_of": 8},
    "gemma3_text": {"query_pre_attn_scalar": 16, "sliding_window_pattern": 2},
}
# These hold a decoder in text_config. Their towers' keys are read by transformers itself.
WRAPPERS = {"gemma3": "gemma3_text", "idefics3": "llama", "smolvlm": "llama"}
WRAPPERS |= {family: f"{family}_text" for family in ("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe")}
# Their keys differ too much from the others', so test_gemma4_keys.py has their cases.
MODEL_TYPES = [family for family in SERVED_MODEL_TYPES if not family.startswith("gemma4")]
DECODERS = [family for family in MODEL_TYPES if family not in WRAPPERS]
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
TOWER_KEYS = {"text_config", "vision_config", "image_size", "patch_size", "num_channels", "layer_norm_eps"}
TOWER_KEYS |= {"scale_factor", "mm_tokens_per_image"}
TOWER_KEYS |= {*qwen_checkpoints.TOWER, *qwen_checkpoints.IMAGE_TOKENS} - SIZES.keys()
TOWER_KEYS |= {"in_channels", "out_hidden_size", "deepstack_visual_indexes"}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "patch_size": 2}
QWEN_TOWER |= {"out_hidden_size": 16, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
TOWER_KEYS |= {f"{name}_token_{end}" for name in ("image", "boi", "eoi") for end in ("id", "index")}
# They make a classifier, which test_pooled_keys.py covers.
HEAD_KEYS = {"id2label", "num_labels", "problem_type"}

WINDOWED = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 0}
MIXED_LAYERS = ["full_attention", "sliding_attention"]
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": ORIGINAL}
LONGROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": ORIGINAL,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.5, 2.0, 2.5, 3.0],
    "long_factor": [1.5, 2.0, 4.0, 6.0, 9.0, 16.0, 20.0, 30.0],
}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}

# A case is named by its key, and then by its variant if it has several.
CASES = {
    "vocab_size": {"vocab_size": 100},
    "hidden_size": {"hidden_size": 96},
    "intermediate_size": {"intermediate_size": 48, "mlp_only_layers": [0]},
    "num_hidden_layers": {"num_hidden_layers": 4},
    "num_attention_heads": {"num_attention_heads": 2},
    "num_key_value_heads": {"num_key_value_heads": 1},
    "head_dim": {"head_dim": 32},
    "max_position_embeddings": {"max_position_embeddings": max(LENGTHS)},
    "pad_token_id": {"pad_token_id": TOKENS[3]},
    "is_encoder_decoder": {"is_encoder_decoder": True},
    "architectures": {"architectures": ["OtherForCausalLM"]},
    "rms_norm_eps": {"rms_norm_eps": 0.1},
    "tie_word_embeddings on": {"tie_word_embeddings": True},
    "tie_word_embeddings off": {"tie_word_embeddings": False},
    "attention_bias on": {"attention_bias": True},
    "attention_bias off": {"attention_bias": False},
    "mlp_bias": {"mlp_bias": True},
    "hidden_act": {"hidden_act": "gelu"},
    "hidden_activation": {"hidden_activation": "relu"},
    "is_causal": {"is_causal": False},
    "use_bidirectional_attention": {"use_bidirectional_attention": True},
    "per_layer_config": {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}},
    "sliding_window": {"sliding_window": WINDOW},
    "use_sliding_window": WINDOWED | {"no_rope_layers": [1, 0]},
    "max_window_layers": WINDOWED | {"max_window_layers": 1},
    "layer_types": WINDOWED | {"layer_types": MIXED_LAYERS},
    "sliding_window_pattern": {"sliding_window_pattern": 3, "sliding_window": WINDOW},
    "no_rope_layers": {"no_rope_layers": [0, 1]},
    "no_rope_layer_interval": {"no_rope_layer_interval": 2},
    "num_local_experts": {"num_local_experts": 3},
    "num_experts": {"num_experts": 3, "num_local_experts": ...},
    "num_experts_per_tok": {"num_experts_per_tok": 1},
    "moe_intermediate_size": {"moe_intermediate_size": 48},
    "norm_topk_prob on": {"norm_topk_prob": True, "num_experts_per_tok": 1},
    "norm_topk_prob off": {"norm_topk_prob": False, "num_experts_per_tok": 1},
    "decoder_sparse_step": {"decoder_sparse_step": 2},
    "mlp_only_layers": {"mlp_only_layers": [1]},
    "swiglu_alpha": {"swiglu_alpha": 0.5},
    "swiglu_limit": {"swiglu_limit": 0.5},
    "attention_multiplier": {"attention_multiplier": 0.1},
    "embedding_multiplier": {"embedding_multiplier": 3.0},
    "residual_multiplier": {"residual_multiplier": 0.4},
    "logits_scaling": {"logits_scaling": 2.0},
    "query_pre_attn_scalar": {"query_pre_attn_scalar": 64},
    "attn_logit_softcapping": {"attn_logit_softcapping": 1.0},
    "final_logit_softcapping": {"final_logit_softcapping": 1.0},
    "norm_eps": {"norm_eps": 0.1},
    "tie_embedding": {"tie_embedding": False, "tie_word_embeddings": True},
    "full_attn_idxs": {"full_attn_idxs": [0]},
    "full_attention_interval": {"full_attention_interval": 3, "num_hidden_layers": 3},
    "layer_types linear": {"layer_types": ["full_attention", "linear_attention"]},
    "linear_conv_kernel_dim": {"linear_conv_kernel_dim": 3},
    "linear_num_key_heads": {"linear_num_key_heads": 1},
    "linear_num_value_heads": {"linear_num_value_heads": 6},
    "linear_key_head_dim": {"linear_key_head_dim": 32},
    "linear_value_head_dim": {"linear_value_head_dim": 32},
    "shared_expert_intermediate_size": {"shared_expert_intermediate_size": 40},
    "conv_L_cache 1": {"conv_L_cache": 1},
    "conv_L_cache 7": {"conv_L_cache": 7},
    "conv_bias": {"conv_bias": True},
    "block_ff_dim": {"block_ff_dim": 100},
    "block_auto_adjust_ff_dim": {"block_auto_adjust_ff_dim": False},
    "block_ffn_dim_multiplier": {"block_ffn_dim_multiplier": 1.55},
    "block_multiple_of": {"block_multiple_of": 20},
    "rope_theta": {"rope_theta": 50.0},
    "rope_local_base_freq": {"rope_local_base_freq": 50.0},
    "partial_rotary_factor": {"partial_rotary_factor": 0.5},
    "original_max_position_embeddings": {"original_max_position_embeddings": ORIGINAL, "rope_scaling": LONGROPE},
    "rope_scaling yarn": {"rope_scaling": YARN},
    "rope_scaling longrope": {"rope_scaling": LONGROPE, "no_rope_layers": [1, 0]},
    "rope_scaling type": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "rope_scaling hiding": {"rope_scaling": YARN, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
    "rope_parameters": {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
}
# What goes in rope_parameters. One reader serves all families, so these run on those that use it differently.
ROPE_CASES = {
    "rope_type default": {"rope_type": "default"},
    "rope_type linear": {"rope_type": "linear", "factor": 4.0},
    "rope_type llama3": LLAMA3,
    "rope_type yarn": YARN,
    "rope_type longrope": LONGROPE,
    "rope_type dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "rope_type proportional": {"rope_type": "proportional", "partial_rotary_factor": 0.5, "factor": 2.0},
    "rope_theta": {"rope_type": "default", "rope_theta": 50.0},
    "partial_rotary_factor": {"rope_type": "default", "partial_rotary_factor": 0.5},
    "factor": LONGROPE | {"factor": 1000.0},
    "original_max_position_embeddings": YARN | {"original_max_position_embeddings": 200},
    "attention_factor yarn": YARN | {"attention_factor": 0.7},
    "attention_factor longrope": LONGROPE | {"attention_factor": 0.7},
    "beta_fast": YARN | {"beta_fast": 1.2, "original_max_position_embeddings": 200},
    "beta_slow": YARN | {"beta_slow": 0.05},
    "mscale": YARN | {"mscale": 2.0, "mscale_all_dim": 1.0},
    "mscale_all_dim": YARN | {"mscale_all_dim": 2.0},
    "truncate": YARN | {"truncate": False},
    "low_freq_factor": LLAMA3 | {"low_freq_factor": 0.2},
    "high_freq_factor": LLAMA3 | {"high_freq_factor": 9.0},
    "short_factor": LONGROPE | {"short_factor": LONGROPE["long_factor"]},
    "long_factor": LONGROPE | {"long_factor": [2.0] * 8},
    "mrope_section": {"rope_type": "default", "mrope_section": [2, 3, 3]},
}

# The cases that may be refused, and the key that the refusal names. Any other must run.
REFUSED = {
    "architectures": "architectures",
    "hidden_act": "hidden_act",
    "is_causal": "is_causal",
    "use_bidirectional_attention": "use_bidirectional_attention",
    "per_layer_config": "per_layer_config",
    "partial_rotary_factor": "partial_rotary_factor",
    "rope_scaling hiding": "rope_scaling",
    "conv_L_cache 1": "conv_L_cache",
    "rope_type dynamic": "rope_type",
}
REFUSED_BY_FAMILY = {
    "gemma3_text": {
        "hidden_activation": "hidden_activation",
        "attn_logit_softcapping": "attn_logit_softcapping",
        "final_logit_softcapping": "final_logit_softcapping",
        "rope_scaling type": "rope_scaling.type",
        "truncate": "truncate",
    },
    **{
        family: {"layer_types": "layer_types"}
        for family in ("llama", "granite", "granitemoe", "lfm2", "mixtral", "phi3", "qwen3_moe")
    },
    **{
        family: {
            "layer_types": "layer_types",
            "rope_scaling longrope": "long_factor",
            "original_max_position_embeddings": "long_factor",
        }
        for family in ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "qwen3_vl_text", "qwen3_vl_moe_text")
    },
}
# transformers cannot load these, so there is nothing to compare with.
NOT_IN_TRANSFORMERS = {
    ("phi3", "rope_scaling yarn"),
    ("phi3", "rope_scaling type"),
    ("gemma3_text", "rope_scaling hiding"),
    ("granitemoe", "num_experts"),
}


def values_of(family, changes=None):
    """A key that is changed to `...` is left out."""
    values = {"model_type": family} | SIZES | BASES.get(family, {}) | (changes or {})
    return copy.deepcopy({key: value for key, value in values.items() if value is not ...})


def read(values):
    return read_spec(Config(values, "config.json: "))


def refusal(values):
    try:
        read(values)
    except CheckpointError as error:
        return str(error)
    return None


def is_refused(values, family, case):
    reason = refusal(values)
    if not reason:
        return False
    allowed = REFUSED | REFUSED_BY_FAMILY.get(family, {})
    if "linear_num_key_heads" not in values.get("text_config", values):
        allowed["layer_types linear"] = "layer_types"
    if family == "gemma3_text" and "long_factor" in json.dumps(values):
        allowed[case] = "long_factor"
    assert case in allowed, reason
    assert f"{allowed[case]} " in reason
    return True


def assert_matches_transformers(values, folder, auto_class=transformers.AutoModelForCausalLM):
    if values["model_type"] in ("qwen3_vl_text", "qwen3_vl_moe_text"):
        # transformers has these only beside a tower.
        tie = {key: value for key, value in values.items() if key == "tie_word_embeddings"}
        outer = {"model_type": values["model_type"].removesuffix("_text"), "vision_config": QWEN_TOWER}
        values = outer | tie | {"text_config": values}
        auto_class = transformers.AutoModelForImageTextToText
    model = write_model(folder, values, auto_class)
    checkpoint = open_checkpoint(folder)
    default = read(values)
    for length in LENGTHS:
        # The default context, unless the sequence needs more.
        architecture = default.for_context(max(default.max_model_len, length))
        backend = CpuBackend("none", 1, instruction_sets()[0])
        decoder = Decoder(architecture, checkpoint.weights(), backend)
        cache = CacheConfig.of(architecture.cache_specs, length, use_windows=False)
        actual = run_forward(backend, decoder, TOKENS[:length], chunk_size=24, cache=cache)
        with torch.no_grad():
            expected = model(torch.tensor([TOKENS[:length]]), use_cache=False).logits[0].numpy()
        assert np.abs(expected).max() > 50 * TOLERANCE
        assert_logits(actual, expected, folder)


def key_of(case):
    return case.partition(" ")[0]


def own_cases(family):
    keys = keys_of(family) | {"layer_types", "original_max_position_embeddings", "partial_rotary_factor"}
    # Qwen3-VL has this one beside its text_config.
    keys.add("tie_word_embeddings")
    if "num_experts_per_tok" in keys:
        keys |= {"num_experts", "num_local_experts"}
    return [case for case in CASES if key_of(case) in keys and (family, case) not in NOT_IN_TRANSFORMERS]


@pytest.mark.parametrize("family", MODEL_TYPES)
def test_every_key_that_transformers_reads_has_a_case(family):
    assert keys_of(family) - TOWER_KEYS - HEAD_KEYS - set(map(key_of, CASES)) == set()


def test_every_rope_parameter_and_type_has_a_case():
    assert RopeParameters.__annotations__.keys() - set(map(key_of, ROPE_CASES)) == set()
    assert {f"rope_type {name}" for name in ROPE_INIT_FUNCTIONS} - ROPE_CASES.keys() == set()


@pytest.mark.parametrize(("family", "case"), [(family, case) for family in DECODERS for case in own_cases(family)])
def test_a_key_is_honoured_or_refused(family, case, tmp_path):
    values = values_of(family, CASES[case])
    if not is_refused(values, family, case):
        assert_matches_transformers(values, tmp_path)


@pytest.mark.parametrize("family", DECODERS)
def test_another_familys_key_has_no_effect_or_is_refused(family):
    own = own_cases(family)
    for case, changes in CASES.items():
        if case not in own and (family, case) not in NOT_IN_TRANSFORMERS:
            values = values_of(family, changes)
            if not is_refused(values, family, case):
                without = values_of(family, changes | {key_of(case): ...})
                assert comparable(read(values)) == comparable(read(without)), case


@pytest.mark.parametrize(
    ("family", "case"),
    [
        (family, case)
        for family in ("llama", "phi3", "gemma3_text")
        for case, rope in ROPE_CASES.items()
        if family != "phi3" or rope["rope_type"] in ("default", "longrope")
    ],
)
def test_a_rope_parameter_is_honoured_or_refused(family, case, tmp_path):
    rope = ROPE_CASES[case]
    changes = {"rope_parameters": dict.fromkeys(MIXED_LAYERS, rope) if family == "gemma3_text" else rope}
    if family == "phi3":
        changes["original_max_position_embeddings"] = ORIGINAL
    values = json.loads(json.dumps(values_of(family, changes)))
    if not is_refused(values, family, case):
        assert_matches_transformers(values, tmp_path)


@pytest.mark.parametrize("name", ["su", "yarn"])
@pytest.mark.parametrize("layout", ["rope_scaling", "rope_parameters"])
def test_phi3s_early_names_for_longrope(name, layout, tmp_path):
    rope = {"type": name, "short_factor": LONGROPE["short_factor"], "long_factor": LONGROPE["long_factor"]}
    values = values_of("phi3", {layout: rope, "original_max_position_embeddings": ORIGINAL})
    assert_matches_transformers(values, tmp_path)


@pytest.mark.parametrize("family", WRAPPERS)
@pytest.mark.parametrize("case", ["rms_norm_eps", "rope_theta", "tie_word_embeddings on", "is_causal"])
@pytest.mark.parametrize("place", ["text_config", "beside it"])
def test_a_vision_models_keys_count_where_transformers_reads_them(family, case, place, tmp_path):
    inner = WRAPPERS[family]
    tower = QWEN_TOWER if family.startswith("qwen") else TOWER
    values = {"model_type": family, "vision_config": tower, "text_config": values_of(inner)}
    (values["text_config"] if place == "text_config" else values).update(copy.deepcopy(CASES[case]))
    if not is_refused(values, inner, case):
        assert_matches_transformers(values, tmp_path, transformers.AutoModelForImageTextToText)


@pytest.mark.parametrize("family", DECODERS)
def test_a_key_that_is_left_out_has_transformers_default_or_is_asked_for(family):
    """No weights are needed: the config must mean the same once transformers has filled it in."""
    wide = {"hidden_size": 1024, "num_attention_heads": 32, "num_hidden_layers": 30, "max_position_embeddings": 131_072}
    wide |= {"use_sliding_window": True}
    variants = [values_of(family, wide)]
    variants += [values_of(family, wide | {key: ...}) for key in variants[0] if key != "model_type"]
    variants += [values_of(family, wide | {"head_dim": ..., "sliding_window": None})] * (family in ("mistral", "qwen2"))
    variants += [values_of(family, wide | {"hidden_size": 512, "rope_scaling": LONGROPE})] * (family == "phi3")
    for values in variants:
        if reason := refusal(values):
            assert any(f"{key} is missing" in reason for key in (*SIZES, *BASES.get(family, ()), "num_experts"))
            continue
        architecture = read(values)
        filled = transformers.AutoConfig.for_model(**copy.deepcopy(values)).to_dict()
        assert comparable(architecture) == comparable(read(filled)), values
        anatomy = Anatomy.of(read_spec_for_sizing(Config(values, "")))
        assert anatomy == Anatomy.of(read_spec_for_sizing(Config(filled, ""))), values
        assert anatomy.tie_word_embeddings == architecture.tie_word_embeddings
