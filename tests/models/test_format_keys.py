"""Each key of GGUF's metadata and of a quantization_config: it is read, has no effect, or is refused by name."""

import inspect
from pathlib import Path

import gguf
import pytest
import transformers
from support import checkpoints, ggufs
from support.config_keys import comparable
from support.programs import assert_logits, model_logits, random_tokens

from tokenmill import CheckpointError
from tokenmill.backends.cpu import CpuBackend, instruction_sets
from tokenmill.checkpoint.gguf.config import model_config
from tokenmill.checkpoint.quantized import read_method
from tokenmill.checkpoint.weights import Entry
from tokenmill.json_config import Config
from tokenmill.models.families import read_spec

TOKENS = random_tokens(80)
SIZES = {
    "block_count": 6,
    "context_length": 1024,
    "embedding_length": 64,
    "feed_forward_length": 112,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "rope.freq_base": 1e4,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 256,
}
EXPERTS = {"expert_count": 4, "expert_used_count": 2}
DELTA_RULE = {
    "ssm.conv_kernel": 4,
    "ssm.state_size": 16,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 4,
    "ssm.inner_size": 64,
}
QWEN_EXPERTS = EXPERTS | {"expert_feed_forward_length": 32, "expert_shared_feed_forward_length": 32}
ARCHITECTURES = {
    "qwen35": DELTA_RULE,
    "qwen35moe": DELTA_RULE | QWEN_EXPERTS,
    "qwen3next": DELTA_RULE | QWEN_EXPERTS,
    "qwen3vl": {},
    "qwen3vlmoe": EXPERTS | {"expert_feed_forward_length": 32},
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3moe": EXPERTS | {"expert_feed_forward_length": 32},
    "phi3": {},
    "granite": {"logit_scale": 2.0},
    "granitemoe": EXPERTS | {"logit_scale": 2.0},
    "smollm3": {},
    "gemma3": {"attention.sliding_window": 20},
    "lfm2": {"attention.head_count_kv": [0, 0, 2, 0, 2, 0], "shortconv.l_cache": 3},
    "gpt-oss": EXPERTS | {"attention.sliding_window": 20},
}
GGUF_KEYS = [
    key.removeprefix("{arch}.")
    for group in (gguf.Keys.LLM, gguf.Keys.Attention, gguf.Keys.Rope, gguf.Keys.ShortConv, gguf.Keys.SSM)
    for key in vars(group).values()
    if isinstance(key, str) and key.startswith("{arch}.") and "{dense}" not in key
]
# llama.cpp has these, and the gguf package lacks them.
GGUF_KEYS += ["attention.rope_pattern", "rope.scaling.yarn_truncate", "hidden_activation"]
# Any other key is set to 8.
SWITCHED_ON = {
    "attention.causal": False,
    "attention.rope_pattern": [False] * 6,
    "attention.key_length": 32,
    "context_length": 4096,
    "nextn_predict_layers": 1,
    "rope.dimension_sections": [1, 1, 1, 0],
    "ssm.state_size": 32,
    "ssm.group_count": 4,
    "ssm.time_step_rank": 2,
    "ssm.inner_size": 128,
    "expert_used_count": 3,
    "expert_weights_norm": False,
    "rope.scaling.type": "linear",
    "rope.scaling.finetuned": False,
    "rope.scaling.yarn_truncate": False,
    "hidden_activation": "gelu",
}
# The tensors say the same, or llama.cpp does not use the key for these architectures.
GGUF_WITHOUT_EFFECT = {"vocab_size", "tensor_data_layout", "attention.layer_norm_epsilon", "expert_feed_forward_length"}
# Some refusals come once the metadata has become a config.
NAMES_IN_TRANSFORMERS = {
    "expert_count": "num_experts_per_tok",
    "embedding_length": "head_dim",
    "attention.head_count": "head_dim",
    "attention.head_count_kv": "num_key_value_heads",
    "rope.scaling.yarn_truncate": "truncate",
}


def read_metadata(name, changes):
    values = {f"{name}.{key}": value for key, value in (SIZES | ARCHITECTURES[name] | changes).items()}
    file = Config({"general.architecture": name} | values, "model.gguf: ")
    names = ["token_embd.weight", *(f"blk.{layer}.attn_norm.weight" for layer in range(6))]
    entries = {each: Entry(each, Path(), "F32", (400, 64), 0, 0) for each in names}
    return comparable(read_spec(Config(model_config(file, entries, list), "model.gguf: ")))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_gguf_key_changes_the_model_or_is_refused(name):
    has_experts = "expert_count" in ARCHITECTURES[name]
    harmless = set(GGUF_WITHOUT_EFFECT)
    harmless |= set() if has_experts else {"expert_weights_norm"}
    harmless |= set() if name.startswith("granite") else {"rope.scaling.finetuned"}
    harmless |= {"expert_used_count"} if name == "llama" else set()
    # Every layer has experts, whose width has another key.
    harmless |= {"feed_forward_length"} if name.startswith("qwen") and has_experts else set()
    plain = read_metadata(name, {})
    ignored = set()
    refusals = {}
    for key in GGUF_KEYS:
        value = True if (name, key) == ("gpt-oss", "rope.scaling.yarn_truncate") else SWITCHED_ON.get(key, 8)
        try:
            if read_metadata(name, {key: value}) == plain:
                ignored.add(key)
        except CheckpointError as error:
            refusals[key] = str(error)
    assert ignored - harmless == set()
    for key, reason in refusals.items():
        assert key in reason or NAMES_IN_TRANSFORMERS[key] in reason


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_gguf_keys_that_ask_for_nothing_new_are_accepted(name):
    neutral = {
        "vocab_size": 400,
        "attention.causal": True,
        "attention.value_length": 16,
        "rope.dimension_count": 16,
        "rope.scaling.finetuned": True,
        "rope.freq_base_swa": 1e4,
        "expert_shared_feed_forward_length": 0,
        "expert_group_count": 0,
        "pooling_type": gguf.PoolingType.LAST.value,
    }
    neutral = {key: value for key, value in neutral.items() if key not in ARCHITECTURES[name]}
    assert read_metadata(name, neutral) == read_metadata(name, {})


def early_linear_scaling(out):
    out.add_float32("llama.rope.scale_linear", 4.0)


def untruncated_yarn(out):
    out.add_bool("llama.rope.scaling.yarn_truncate", False)


def rope_pattern(out):
    out.add_array("smollm3.attention.rope_pattern", [False, True])


def window_every_third(out):
    out.add_uint32("gpt-oss.attention.sliding_window_pattern", 3)


def no_attention_scale(out):
    del out.kv_data[0]["granite.attention.scale"]


def no_rope_base(out):
    del out.kv_data[0]["smollm3.rope.freq_base"]


def no_scaling(out):
    assert "gpt-oss.rope.scaling.factor" not in out.kv_data[0]


YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32, "truncate": False}
PLAIN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
GPT_OSS = checkpoints.FAMILIES["gpt_oss"]


@pytest.mark.parametrize(
    ("edit", "family", "config"),
    [
        (early_linear_scaling, "llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
        (untruncated_yarn, "llama", {"rope_parameters": YARN}),
        (rope_pattern, "smollm3", {"no_rope_layers": [0, 1], "pad_token_id": 0}),
        (window_every_third, "gpt_oss", GPT_OSS | {"layer_types": ["sliding_attention"] * 2}),
        (no_attention_scale, "granite", {"attention_multiplier": 0.25}),
        (no_rope_base, "smollm3", PLAIN_ROPE | {"pad_token_id": 0}),
        (no_scaling, "gpt_oss", GPT_OSS | PLAIN_ROPE),
    ],
)
def test_a_gguf_key_or_its_absence_means_what_it_does_in_llama_cpp(tmp_path, edit, family, config):
    folder = checkpoints.save(tmp_path, family, **config)
    path = tmp_path / "model.gguf"
    ggufs.write(folder, path, edit=edit)
    actual = model_logits(CpuBackend("none", 1, instruction_sets()[0]), path, TOKENS)
    assert_logits(actual, checkpoints.expected_logits(folder, TOKENS), path)


METHODS = {
    "awq": transformers.AwqConfig,
    "gptq": transformers.GPTQConfig,
    "fp8": transformers.FineGrainedFP8Config,
    "fbgemm_fp8": transformers.FbgemmFp8Config,
    "compressed-tensors": transformers.CompressedTensorsConfig,
    "mxfp4": transformers.Mxfp4Config,
}
VALID = {"gptq": {"bits": 4}, "compressed-tensors": {"format": "pack-quantized"}}
REFUSED = {
    ("awq", "bits"): 8,
    ("awq", "zero_point"): False,
    ("awq", "backend"): "llm-awq",
    ("gptq", "bits"): 3,
    ("gptq", "format"): "marlin",
    ("fp8", "weight_block_size"): [128],
    ("fp8", "expert_dtype"): "fp4",
    ("compressed-tensors", "format"): "mxfp4-pack-quantized",
    ("compressed-tensors", "config_groups"): {
        "group_0": {"weights": {"type": "float", "num_bits": 4, "group_size": 32}}
    },
    ("compressed-tensors", "quant_method"): "other",
}
# The tensors' names, types and shapes say the same. test_prequantized.py reads each layout.
IN_THE_TENSORS = """group_size desc_act act_group_aware sym scale_fmt ignore modules_to_not_convert modules_to_convert
    modules_in_block_to_quantize block_name_to_quantize quantization_status"""
FOR_QUANTIZING = """tokenizer dataset damp_percent true_sequential meta model_seqlen module_name_preceding_first_block
    batch_size pad_token_id cache_block_outputs global_compression_ratio kwargs"""
# These choose kernels, and how far those round activations and KV. We round by our own settings.
FOR_KERNELS = """backend max_input_length run_compressed dequantize use_optimized_inference activation_scheme
    activation_scale_ub kv_cache_scheme"""


@pytest.mark.parametrize("method", METHODS)
def test_every_key_of_a_quantization_config_is_accounted_for(method):
    covered = {key for own, key in REFUSED if own == method}
    covered |= set(f"{IN_THE_TENSORS} {FOR_QUANTIZING} {FOR_KERNELS}".split())
    assert inspect.signature(METHODS[method].__init__).parameters.keys() - covered == {"self"}


@pytest.mark.parametrize(("method", "key"), REFUSED)
def test_a_quantization_key_that_we_cannot_honour_is_refused(method, key):
    values = {"quant_method": method} | VALID.get(method, {})
    assert read_method(Config({"quantization_config": values}, ""))
    with pytest.raises(CheckpointError, match=f"quantization_config.{key}"):
        read_method(Config({"quantization_config": values | {key: REFUSED[method, key]}}, ""))
