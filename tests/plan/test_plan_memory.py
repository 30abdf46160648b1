import json
import shlex

import pytest
import torch
import transformers
from support.plans import DATA, LARGE, SMALL, SPARSE, needs_data
from support.plans import plan as plan_of

from tokenmill.errors import CheckpointError, SettingsError
from tokenmill.json_config import Config
from tokenmill.models.families import FAMILIES, read_spec_for_sizing
from tokenmill.sizing.anatomy import Anatomy

MIB, GIB = 1 << 20, 1 << 30


def test_llama_70b_has_327680_kv_bytes_a_token(plan):
    found = plan(LARGE, gpu="h100")
    assert (found.kv_bytes_per_token, round(found.weights_bytes / 1e9)) == (327_680, 141)
    assert plan(LARGE, gpu="h100", tensor_parallel_size=8).kv_bytes_per_token == 327_680
    assert plan(LARGE, gpu="h100", kv_cache_dtype="fp8").kv_bytes_per_token == 163_840


@needs_data
@pytest.mark.parametrize(
    ("name", "kv_bytes", "fixed_bytes", "gigabytes"),
    [
        ("*Llama-3.1-8B", 131_072, 0, 16),
        ("*Llama-3.1-70B", 327_680, 0, 141),
        ("*Qwen3-8B", 147_456, 0, 16),
        ("*Qwen3-30B-A3B", 98_304, 0, 61),
        ("*DeepSeek-V3", 70_272, 0, 673),
        ("*gpt-oss-120b", 36_864, 18 * 128 * 2 * 8 * 64 * 2, 65),
        ("*gemma-4*", 20_480, 25 * 1024 * 2 * 8 * 256 * 2, 51),
        ("*Qwen3.5-35B-A3B", 20_480, 30 * (32 * 128 * 128 * 4 + 3 * 8192 * 2), 70),
        ("*Nemotron-3-Nano*", 6_144, 23 * (64 * 64 * 128 * 4 + 3 * 6144 * 2), 63),
    ],
)
def test_published_configs(name, kv_bytes, fixed_bytes, gigabytes):
    [path] = (DATA / "configs").glob(f"{name}.json")
    found = plan_of(path, tokens=(4000, 96), gpu="h200")
    assert found.kv_bytes_per_token == kv_bytes
    assert found.conversation_bytes == 4096 * kv_bytes + fixed_bytes
    assert round(found.weights_bytes / 1e9) == gigabytes


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"kimi_k2"}))
def test_parameters_are_those_that_transformers_makes(family):
    name = f"{family}_text" if f"{family}_text" in transformers.CONFIG_MAPPING else family
    unset = {"deepseek_v2": {"num_experts_per_tok": 6}}
    config = transformers.AutoConfig.for_model(name, **unset.get(family, {}))
    with torch.device("meta"):
        if family.startswith("qwen3_vl"):
            # These have no class with a head and without a tower.
            real = transformers.AutoModel.from_config(config).num_parameters()
            real += config.vocab_size * config.hidden_size * (not getattr(config, "tie_word_embeddings", False))
        else:
            real = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    anatomy = Anatomy.of(read_spec_for_sizing(Config(json.loads(config.to_json_string(use_diff=False)), "")))
    assert anatomy.num_parameters == pytest.approx(real, rel=0.001)


def test_the_head_size_is_read_and_not_guessed(plan):
    assert plan(SMALL, gpu="l4").kv_bytes_per_token == 20_480


def test_mla_caches_one_latent_vector_on_every_gpu(plan):
    config = SMALL | {"model_type": "deepseek_v3", "kv_lora_rank": 512, "qk_rope_head_dim": 64}
    one, four = (plan(config, gpu="h100", tensor_parallel_size=ways) for ways in (1, 4))
    assert one.kv_bytes_per_token == 11_520
    assert four.conversations_that_fit == pytest.approx(one.conversations_that_fit, rel=0.02)


@pytest.mark.parametrize(("frees", "mebibytes", "words"), [(True, 41.25, "assumed to free"), (False, 80, "keep all")])
def test_windows_cost_what_the_allocator_keeps(plan, frees, mebibytes, words):
    config = SMALL | {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * 5}
    found = plan(config, tokens=(4000, 96), gpu="l4", free_windows=frees)
    assert found.conversation_bytes == mebibytes * MIB
    assert words in found.notes[0]


def test_experts_all_take_memory_but_few_take_time(plan):
    found = plan(SPARSE, gpu="l4")
    assert found.weights_bytes == pytest.approx(80e9, rel=0.02)
    assert not found.fits
    reads = list(found.decode_step_bytes.values())
    assert reads[0] == pytest.approx(8e9, rel=0.02)
    assert reads == sorted(set(reads))
    assert reads[-1] == pytest.approx(found.weights_bytes, rel=0.01)
    all_active = SPARSE | {"num_experts_per_tok": 128}
    assert 3 * plan(SPARSE, users=1, gpu="h200").tpot_ms < plan(all_active, users=1, gpu="h200").tpot_ms


@pytest.mark.parametrize("load", [{"tensor_parallel_size": 1}, {"tensor_parallel_size": 4, "users": 100}])
def test_a_plan_that_does_not_fit_says_by_how_much_and_each_remedy_fits(plan, load):
    given = {"gpu": "h100", "tokens": (8000, 192), "users": 4} | load
    found = plan(LARGE, **given)
    memory, needed = found.memory, given["users"] * 8192 * 327_680 // load["tensor_parallel_size"]
    assert not found.fits
    assert found.shortfall_bytes == memory.weights_bytes + memory.overhead_bytes + needed - int(
        0.9 * memory.total_bytes
    )
    assert len(found.would_fit) >= 3
    for remedy in found.would_fit:
        words = remedy.partition(",")[0].replace("--concurrency", "--users").split()
        change = {flag[2:].replace("-", "_"): value for flag, value in zip(words[::2], words[1::2], strict=True)}
        assert plan(LARGE, **given | change).fits, remedy


def test_the_parts_of_memory_add_up(plan):
    memory = plan(LARGE, gpu="h200", tensor_parallel_size=2, gpu_memory_utilization=0.8).memory
    assert memory.headroom_bytes == pytest.approx(0.2 * memory.total_bytes)
    assert memory.weights_bytes + memory.overhead_bytes + memory.kv_bytes + memory.headroom_bytes == memory.total_bytes


def test_real_file_sizes_and_the_licence_come_from_the_folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMALL))
    (tmp_path / "README.md").write_text("---\nlicense: other\nlicense_name: own-terms\n---\n")
    computed = plan_of(tmp_path, gpu="l4").weights_bytes
    index = {"metadata": {"total_size": computed + 5}, "weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert plan_of(tmp_path, gpu="l4").weights_bytes == computed + 5
    for name in ("1", "2"):
        with (tmp_path / f"{name}.safetensors").open("wb") as file:
            file.truncate(computed * 3 // 5)
    found = plan_of(tmp_path / "config.json", gpu="l4")
    assert (found.weights_bytes, found.weights_from, found.licence) == (2 * (computed * 3 // 5), "files", "own-terms")
    assert plan_of(tmp_path, gpu="l4", quantization="fp8").weights_bytes < 0.7 * computed
    (tmp_path / "1.safetensors").write_text("a pointer to a file that was not fetched")
    found = plan_of(tmp_path, gpu="l4")
    assert (found.weights_bytes, "hold only" in found.notes[0]) == (computed, True)


@pytest.mark.parametrize(
    ("stored", "name"),
    [
        ({"quant_method": "awq", "bits": 4}, "int4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4"),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"g": {"weights": {"type": "float", "num_bits": 8}}},
            },
            "fp8",
        ),
    ],
)
def test_a_quantized_checkpoint_keeps_its_format(plan, stored, name):
    found = plan(LARGE | {"quantization_config": stored}, gpu="h200")
    assert (found.layout.quantization, found.weights_bytes) == (
        name,
        plan(LARGE, gpu="h200", quantization=name).weights_bytes,
    )
    assert "--quantization" not in found.commands["vllm"]


def test_our_engine_allocates_what_was_planned(tiny, serve):
    found = plan_of(tiny, gpu="cpu", quantization="int4", kv_cache_dtype="int8", max_num_seqs=3)
    server = serve(*shlex.split(found.commands["tokenmill"])[3:])
    assert server.metric(
        "vllm:cache_config_info", num_gpu_blocks=str(found.memory.kv_bytes // found.kv_bytes_per_token // 16)
    )
    assert f"weights {found.weights_bytes / 1024:.0f} KiB" in server.stderr


def test_a_model_too_large_for_this_machine_says_so(plan):
    found = plan(LARGE | {"num_hidden_layers": 8000}, gpu="cpu")
    assert (found.fits, found.tpot_ms) == (False, None)
    assert found.shortfall_bytes > 1000 * GIB
    assert "more memory" in found.would_fit[0]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "lama"}, "'lama'.* Did you mean llama"),
        ({"model_type": None}, "model_type is missing"),
        ({"layer_types": ["chunked_attention"] * 10}, "'chunked_attention'"),
        ({"layer_types": ["full_attention"]}, "1 entries for 10 layers"),
        ({"num_kv_shared_layers": 2}, "num_kv_shared_layers"),
        ({"num_key_value_heads": 5}, "does not divide"),
        ({"hidden_size": "big"}, "hidden_size should be a whole number"),
        ({"model_type": "mixtral", "num_experts": 4, "num_experts_per_tok": 8}, "only 4 experts"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "*X"}, "'X'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
    ],
)
def test_what_is_not_known_is_named(plan, change, words):
    with pytest.raises(CheckpointError, match=words):
        plan(SMALL | change, gpu="h100")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"gpu": "h101"}, "no GPU named h101. Did you mean h100"),
        ({"gpu": "h100-pcie"}, "no GPU named"),
        ({"gpu": "h100", "tensor_parallel_size": 3}, "does not divide the model's 16 heads"),
        ({"tensor_parallel_size": 3}, "does not divide"),
        ({"gpu": "h100", "pipeline_parallel_size": 11}, "10 layers"),
        ({"gpu": "h100", "enable_expert_parallel": True}, "needs a model with experts"),
        ({"gpu": "h100", "threads": 2}, "only to --gpu cpu"),
        ({"gpu": "cpu", "tensor_parallel_size": 2}, "only to GPUs"),
        ({"gpu": "cpu", "quantization": "fp8"}, "int8, int4, none"),
        ({"gpu": "h100", "kv_cache_dtype": "int8"}, "fp8 on GPUs"),
        ({"gpu": "h100", "max_model_len": 100}, "320 tokens"),
        ({"gpu": "h100", "tokens": (200_000, 1)}, "supports 131,072"),
        ({"prefill_decode": "2"}, "like 1:2"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(plan, flags, words):
    with pytest.raises(SettingsError, match=words):
        plan(SMALL, **flags)


def test_the_context_must_fit_too(plan):
    flags = {"gpu": "h100", "tensor_parallel_size": 2, "users": 1}
    found = plan(LARGE, max_model_len="128K", **flags)
    assert (found.fits, "--max-model-len 320" in found.would_fit) == (False, True)
    assert "--max-model-len 9064 " in plan(LARGE, tokens=(9000, 64), **flags).commands["vllm"]


@pytest.mark.parametrize("method", [{}, {"workload": "default"}])
def test_a_pipeline_with_room_for_one_conversation_serves_one(plan, method):
    found = plan(SMALL, users=1, gpu="l4", pipeline_parallel_size=2, kv_cache_memory_bytes="4MiB", **method)
    assert (found.conversations_that_fit, found.fits, found.targets_met) == (1, True, True)
