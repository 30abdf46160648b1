"""NVFP4 from ModelOpt, compressed-tensors and GGUF, mixed with FP8 and 16-bit layers."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from support import checkpoints, devices, gemma_checkpoints, ggufs, nvfp4, qwen_checkpoints, skips
from support.programs import assert_logits, logits_of_prompts, model_logits, random_tokens

from tokenmill import LLM, CheckpointError
from tokenmill.backends.cpu import CpuBackend, instruction_sets
from tokenmill.backends.ops import Linear
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.checkpoint import open_checkpoint
from tokenmill.checkpoint.gguf.blocks import TYPE_NAMES
from tokenmill.checkpoint.options import LoadOptions
from tokenmill.checkpoint.quantized import read_method
from tokenmill.json_config import Config
from tokenmill.lab.plan.subject import find_subject

TOKENS = random_tokens(24)
ISA = instruction_sets()[0]
DOWN = "model.layers.1.mlp.down_proj"
CONFIGS = Path(__file__).parents[3] / "shared/data/configs"
PRODUCERS = pytest.mark.parametrize("producer", nvfp4.PRODUCERS)
WIDE = {"intermediate_size": 128}
# Each token then reads every expert's scales, and rounding cannot change which experts it takes.
ALL_EXPERTS = {"num_experts_per_tok": 8}


@pytest.fixture
def plain(tmp_path):
    return checkpoints.save(tmp_path / "plain", **WIDE)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "quantized"


def median_error(actual, expected):
    return np.median(np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1))


@PRODUCERS
def test_weights_read_as_their_producer_means_them_and_take_four_and_a_half_bits(plain, folder, producer):
    meant = nvfp4.quantize(plain, folder, producer)
    weights = open_checkpoint(folder).weights()
    assert len(meant) == 13
    for module, expected in meant.items():
        # A float32 reciprocal stands for compressed-tensors' division.
        tolerance = 0 if producer == "modelopt" else 2**-22
        np.testing.assert_allclose(weights.matrix(module, *expected.shape).floats(), expected, tolerance)
    matrix = CpuBackend("none", 1, ISA).matrix(Linear([weights.matrix(DOWN, 64, 128)]))
    assert matrix.first.bytes == 64 * (128 * 4.5 / 8 + 4)


@pytest.mark.parametrize(
    ("family", "config", "producer"),
    [
        ("qwen3_5", qwen_checkpoints.FAMILIES["qwen3_5"] | WIDE, "modelopt"),
        ("qwen3_5_moe", qwen_checkpoints.FAMILIES["qwen3_5_moe"] | ALL_EXPERTS, "modelopt"),
        ("qwen3_next", qwen_checkpoints.FAMILIES["qwen3_next"] | ALL_EXPERTS, "compressed-tensors"),
        ("gemma4", gemma_checkpoints.FAMILIES["gemma4"] | WIDE, "modelopt"),
        ("gemma4", gemma_checkpoints.SIZES["26B-A4B"] | WIDE, "compressed-tensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mixed_checkpoint_matches_transformers_on_every_backend(tmp_path, folder, family, config, producer):
    plain = checkpoints.save(tmp_path / "plain", family, **config)
    nvfp4.quantize(plain, folder, producer)
    expected = checkpoints.expected_logits(plain, TOKENS)
    assert_logits(model_logits(ReferenceBackend(), folder, TOKENS), expected, folder)
    assert_logits(model_logits(CpuBackend("exact", 1, ISA), folder, TOKENS), expected, folder)

    backend = CpuBackend("none", 1, ISA)
    actual = model_logits(backend, folder, TOKENS)
    # Both round activations to eight bits, and that rounds all the weights besides.
    exact = logits_of_prompts(ReferenceBackend(), folder)
    own_error = median_error(logits_of_prompts(CpuBackend("none", 1, ISA), folder), exact)
    int8_error = median_error(logits_of_prompts(CpuBackend("int8", 1, ISA), plain), exact)
    assert own_error < min(1.5 * int8_error, 0.2)
    assert [" from FP8 to int8" in notice for notice in backend.precisions.notices()] == [True]
    assert np.array_equal(model_logits(CpuBackend("none", 2, ISA), folder, TOKENS, chunk_size=7), actual)

    on_torch = devices.backend(fused=False, has_fp8=False)
    assert median_error(model_logits(on_torch, folder, TOKENS), expected) < 0.01
    assert on_torch.forms.notices() == [
        "Widened: FP8, NVFP4 weights have no GPU kernel here, so they are held as floats"
    ]


def test_hf_quant_config_alone_describes_a_checkpoint(plain, folder):
    nvfp4.quantize(plain, folder, "modelopt", with_fp8=False)
    expected = model_logits(ReferenceBackend(), folder, TOKENS)
    nvfp4.move_to_hf_quant_config(folder)
    assert np.array_equal(model_logits(ReferenceBackend(), folder, TOKENS), expected)
    started = "\n".join(LLM(folder)._model.describe())
    assert "ModelOpt NVFP4" in started
    assert "Rounded again" not in started


@pytest.mark.parametrize("method", ["modelopt_fp4", "modelopt_mixed"])
def test_modelopt_has_other_names(plain, folder, method):
    nvfp4.quantize(plain, folder, "modelopt", with_fp8=False)
    expected = model_logits(ReferenceBackend(), folder, TOKENS)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    checkpoints.edit_json(folder / "config.json", quantization_config=config | {"quant_method": method})
    assert np.array_equal(model_logits(ReferenceBackend(), folder, TOKENS), expected)
    dummy = LoadOptions(is_dummy=True).apply(open_checkpoint(folder))
    assert dummy.weights().matrix(DOWN, 64, 128).scheme == "nvfp4"


def test_a_width_that_is_no_whole_group_of_ours_is_rounded_again_and_says_so(tmp_path, folder):
    plain = checkpoints.save(tmp_path / "plain", intermediate_size=112)
    nvfp4.quantize(plain, folder, "modelopt", with_fp8=False)
    backend = CpuBackend("none", 1, ISA)
    assert median_error(model_logits(backend, folder, TOKENS), checkpoints.expected_logits(plain, TOKENS)) < 0.08
    assert [notice.split(",")[0] for notice in backend.precisions.notices()] == [
        "Rounded again: 2 matrices from NVFP4 to int8"
    ]


@pytest.mark.parametrize(
    ("producer", "changes", "named"),
    [
        ("modelopt", {"weight_scale_2": None}, "weight_scale_2 is missing"),
        ("modelopt", {"weight_scale_2": torch.ones(2)}, r"weight_scale_2 is \(2,\)"),
        ("modelopt", {"weight_scale_2": torch.tensor(torch.nan)}, "weight_scale_2 is damaged"),
        ("modelopt", {"weight_scale": torch.ones(64, 4).to(torch.float8_e4m3fn)}, r"weight_scale is \(64, 4\)"),
        ("modelopt", {"weight_scale": torch.ones(64, 8, dtype=torch.uint8)}, "weight_scale is U8"),
        ("modelopt", {"weight_scale": torch.full((64, 8), -1.0).to(torch.float8_e4m3fn)}, "down_proj is damaged"),
        ("modelopt", {"pre_quant_scale": torch.ones(128)}, "pre_quant_scale has no place"),
        ("compressed-tensors", {"weight_global_scale": torch.zeros(1)}, "weight_global_scale is damaged"),
        ("compressed-tensors", {"weight_zero_point": torch.ones(64, 8)}, "weight_zero_point has no place"),
    ],
)
def test_a_tensor_that_is_wrong_or_unknown_is_named(plain, folder, producer, changes, named):
    def edit(tensors):
        for key, tensor in changes.items():
            tensors.pop(f"{DOWN}.{key}", None)
            if tensor is not None:
                tensors[f"{DOWN}.{key}"] = tensor

    nvfp4.quantize(plain, folder, producer)
    checkpoints.edit_tensors(folder, edit)
    with pytest.raises(CheckpointError, match=named):
        LLM(folder, weight_cache=False)


MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "mixed-precision"}
MXFP4_GROUP = {"weights": {"type": "float", "num_bits": 4, "group_size": 32}}


@pytest.mark.parametrize(
    ("file", "values", "named"),
    [
        ("config.json", MODELOPT | {"quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
        ("config.json", MODELOPT | {"quantized_layers": {"a": {"quant_algo": "MXFP8"}}}, "a.quant_algo is 'MXFP8'"),
        ("config.json", MODELOPT | {"transform_config": {"R1": "hadamard"}}, "transform_config is set"),
        ("config.json", COMPRESSED | {"transform_config": {"R1": "hadamard"}}, "transform_config is set"),
        ("config.json", COMPRESSED | {"config_groups": {"a": MXFP4_GROUP}}, "group_size is 32"),
        ("config.json", COMPRESSED | {"config_groups": {"a": {"format": "marlin-24"}}}, "a.format is 'marlin-24'"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "W4A8_AWQ"}}, "quant_algo is 'W4A8_AWQ'"),
        ("hadamard_packing.json", {"kind": "hadamard-weight-fold"}, "hadamard_packing.json.*rotated"),
    ],
)
def test_an_unknown_algorithm_or_transform_is_refused_without_the_weights(tiny, tmp_path, file, values, named):
    folder = checkpoints.copy(tiny, tmp_path)
    (folder / "model.safetensors").unlink()
    if file == "config.json":
        checkpoints.edit_json(folder / file, quantization_config=values)
    else:
        (folder / file).write_text(json.dumps(values))
    with pytest.raises(CheckpointError, match=f"{named}.*tokenmill gateway"):
        LLM(folder)


@pytest.mark.parametrize(
    ("name", "method"),
    [("nvidia--Qwen3.6-27B-NVFP4", "ModelOpt MIXED_PRECISION"), ("nvidia--Gemma-4-31B-IT-NVFP4", "ModelOpt NVFP4")],
)
def test_released_configs_are_accepted(name, method):
    if not CONFIGS.is_dir():
        pytest.skip(skips.expected("the public configs are not beside the clone"))
    assert read_method(Config.read(CONFIGS / f"{name}.json")).name == method


@pytest.mark.parametrize("with_fp8", [False, True])
@PRODUCERS
def test_a_plan_counts_each_layer_in_its_own_format(tmp_path, folder, producer, with_fp8):
    plain = checkpoints.save(tmp_path / "plain", intermediate_size=256)
    nvfp4.quantize(plain, folder, producer, with_fp8)
    if not with_fp8:
        # As in NVIDIA's Gemma 4.
        config = json.loads((folder / "config.json").read_text())["quantization_config"]
        checkpoints.edit_json(folder / "config.json", quantization_config=config | {"ignore": ["*.self_attn*"]})
    if producer == "modelopt":
        nvfp4.move_to_hf_quant_config(folder)
    attention, mlp = 64 * (64 + 32 + 32 + 64), 3 * 64 * 256
    expected = (attention * (8 if with_fp8 else 16) + mlp * 4.5) / (attention + mlp)
    assert find_subject(str(folder), None).stored.dense.bits == pytest.approx(expected)


class TestGguf:
    @pytest.fixture
    def moe(self, tmp_path):
        config = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
        return checkpoints.save(tmp_path / "moe", "qwen3_moe", **config)

    def test_each_expert_has_its_own_scale_and_activation_scales_are_known(self, moe, tmp_path):
        scales = np.linspace(0.5, 2, 4, dtype=np.float32)

        def edit(out):
            out.add_tensor("blk.0.ffn_gate_exps.scale", scales)
            out.add_tensor("blk.0.attn_v.scale", scales[:1])
            for name in ("attn_q.input_scale", "attn_k.k_scale", "attn_v.v_scale"):
                out.add_tensor(f"blk.0.{name}", scales[:1])

        expected = ggufs.write(moe, path := tmp_path / "model.gguf", ggufs.TYPES.NVFP4, edit)
        weights = open_checkpoint(path).weights()
        name = "model.layers.0.mlp.experts.gate_proj.weight"
        actual = [each.floats() for each in weights.matrices(name, *expected[name].shape)]
        np.testing.assert_allclose(actual, expected[name] * scales[:, None, None], 2**-22)
        values = weights.matrix("model.layers.0.self_attn.v_proj", 32, 64).floats()
        assert np.array_equal(values, expected["model.layers.0.self_attn.v_proj.weight"] / 2)
        exact = model_logits(ReferenceBackend(), path, TOKENS)
        assert median_error(model_logits(CpuBackend("none", 1, ISA), path, TOKENS), exact) < 0.05

    def test_fp8_is_scaled(self, tiny, tmp_path):
        codes = torch.randn(32, 64).to(torch.float8_e4m3fn)
        [number] = [number for number, name in TYPE_NAMES.items() if name == "F8_E4M3"]

        def edit(out):
            # The package does not know this type yet.
            info = out.tensors[0]["blk.0.attn_v.weight"]
            info.tensor, info.nbytes, info.dtype = codes.view(torch.uint8).numpy(), codes.numel(), number
            out.add_tensor("blk.0.attn_v.scale", np.float32([0.3]))

        ggufs.write(tiny, path := tmp_path / "model.gguf", edit=edit)
        values = open_checkpoint(path).weights().matrix("model.layers.0.self_attn.v_proj", 32, 64).floats()
        assert np.array_equal(values, codes.float() * 0.3)

    @pytest.mark.parametrize(
        ("kind", "length", "named"), [("NVFP4", 2, r"attn_v.scale is F32 \(2,\)"), ("Q8_0", 1, "attn_v.scale has no")]
    )
    def test_a_scale_that_does_not_fit_its_matrix_is_named(self, moe, tmp_path, kind, length, named):
        def edit(out):
            out.add_tensor("blk.0.attn_v.scale", np.ones(length, np.float32))

        ggufs.write(moe, path := tmp_path / "model.gguf", gguf.GGMLQuantizationType[kind], edit)
        with pytest.raises(CheckpointError, match=named):
            LLM(path)
