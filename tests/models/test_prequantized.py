"""Each format is packed or unpacked by its own library, and must read as the same weights."""

import importlib.util
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from support import checkpoints, devices
from support.programs import assert_logits, model_logits, random_tokens
from transformers.integrations import finegrained_fp8, mxfp4

from tokenmill import LLM, CheckpointError, SettingsError
from tokenmill.backends.cpu import CpuBackend, instruction_sets
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.checkpoint import open_checkpoint

TOKENS, ISA = random_tokens(40), instruction_sets()[0]
WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
DOWN = "model.layers.1.mlp.down_proj"


def packer(file):
    if not (path := Path(sys.prefix, "packers", file)).exists():
        pytest.skip(f"`make test` installs {file}")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture
def folder(tmp_path):
    return checkpoints.save(tmp_path / "model", **WIDE)


def convert(folder, quantize, **config):
    """`quantize` takes a weight, and gives its tensors and what they stand for."""
    meant = {}

    def edit(tensors):
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            module = name.removesuffix(".weight")
            parts, meant[module] = quantize(tensors.pop(name).float())
            tensors.update({f"{module}.{key}": part.contiguous() for key, part in parts.items()})

    checkpoints.edit_tensors(folder, edit)
    checkpoints.edit_json(folder / "config.json", quantization_config=config)
    return meant


def check(folder, meant, exact):
    weights = open_checkpoint(folder).weights()
    assert len(meant) >= 14
    for module, expected in meant.items():
        # The libraries multiply in 16 bits.
        np.testing.assert_allclose(weights.matrix(module, *expected.shape).floats(), expected.float(), 2**-7, 1e-6)
    backend, reference = CpuBackend("none", 2, ISA), model_logits(ReferenceBackend(), folder, TOKENS)
    errors = np.linalg.norm(model_logits(backend, folder, TOKENS) - reference, axis=1) / np.linalg.norm(
        reference, axis=1
    )
    assert np.median(errors) < 0.1
    assert (not backend.precisions.notices()) == exact
    on_torch = devices.backend(fused=False)
    errors = np.linalg.norm(model_logits(on_torch, folder, TOKENS) - reference, axis=1) / np.linalg.norm(
        reference, axis=1
    )
    assert np.median(errors) < (0.3 if "from FP8 to fp8" in "".join(on_torch.forms.notices()) else 0.01)
    assert ("Rounded again" not in "".join(LLM(folder)._model.describe())) == exact


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


@pytest.mark.parametrize("group", [32, 64, 128])
def test_awq(folder, group):
    dequantize = packer("awq/utils/packing_utils.py").dequantize_gemm

    def quantize(weight):
        rows, columns = weight.shape
        parts = {"qweight": words(columns, rows // 8), "qzeros": words(columns // group, rows // 8)}
        parts["scales"] = (torch.rand(columns // group, rows) / 40).half()
        return parts, dequantize(*parts.values(), 4, group).T

    check(folder, convert(folder, quantize, quant_method="awq", bits=4, group_size=group, version="GEMM"), exact=True)


def gptq(bits, group, symmetric=False, shuffled=False):
    layer = packer("auto_gptq/nn_modules/qlinear/qlinear_cuda.py").QuantLinear

    def quantize(weight):
        rows, columns = weight.shape
        size = columns if group < 0 else group
        order = (torch.randperm(columns) if shuffled else torch.arange(columns)).int() // size
        scales = ((0.5 + torch.rand(rows, columns // size)) / 2**bits / 3).half().float()
        zeros = torch.full_like(scales, 2**bits / 2) if symmetric else torch.randint(1, 2**bits, scales.shape).float()
        plain = torch.nn.Linear(columns, rows, bias=False)
        plain.weight.data = (torch.randint(0, 2**bits, weight.shape) - zeros[:, order]) * scales[:, order]
        (packed := layer(bits, group, columns, rows, bias=True)).pack(plain, scales, zeros, order)
        return packed.state_dict(), plain.weight.data

    return quantize


@pytest.mark.parametrize(
    ("bits", "group", "options", "exact"),
    [
        (4, 128, {"symmetric": True}, True),
        (4, 32, {}, True),
        (4, -1, {}, True),
        (8, 64, {"symmetric": True}, True),
        (8, 64, {}, False),
        (4, 16, {}, False),
        (4, 32, {"shuffled": True}, False),
    ],
    ids=str,
)
def test_gptq(folder, bits, group, options, exact):
    check(folder, convert(folder, gptq(bits, group, **options), quant_method="gptq", bits=bits), exact)


@pytest.mark.parametrize("block", [None, [32, 64]], ids=str)
def test_fp8(folder, block):
    quantizer = SimpleNamespace(quantization_config=SimpleNamespace(weight_block_size=block, scale_fmt="float"))

    def quantize(weight):
        parts = finegrained_fp8.Fp8Quantize(quantizer)._quantize_one("x.weight", weight)
        codes, scales = parts["x.weight"], parts["x.weight_scale_inv"]
        named = (
            {"weight_scale_inv": scales} if block else {"weight_scale": scales[0, 0], "input_scale": torch.tensor(1.0)}
        )
        return {"weight": codes, **named}, finegrained_fp8.Fp8Dequantize(quantizer)._dequantize_one(
            codes, scales, torch.float32
        )

    check(folder, convert(folder, quantize, quant_method="fp8", weight_block_size=block), exact=False)


@pytest.mark.parametrize(
    ("form", "weights", "exact"),
    [
        ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 128}, True),
        ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}, True),
        ("pack-quantized", {"num_bits": 8, "strategy": "channel"}, True),
        ("int-quantized", {"num_bits": 8, "strategy": "channel"}, True),
        ("int-quantized", {"num_bits": 8, "strategy": "tensor", "symmetric": False}, False),
        ("float-quantized", {"num_bits": 8, "type": "float", "strategy": "channel"}, False),
        ("float-quantized", {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [32, 64]}, False),
    ],
    ids=str,
)
def test_compressed_tensors(folder, form, weights, exact):
    model, meant = transformers.AutoModelForCausalLM.from_pretrained(folder), {}
    group = {"targets": ["Linear"], "weights": weights, "format": form}
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": group}, ignore=["lm_head"]))
    for name, module in model.named_modules():
        if scheme := getattr(module, "quantization_scheme", None):
            module.weight_scale.data.uniform_(1, 2).div_(2 ** weights["num_bits"])
            if (zero := getattr(module, "weight_zero_point", None)) is not None and not scheme.weights.symmetric:
                zero.data.random_(-3, 4)
            meant[name] = fake_quantize(module.weight, module.weight_scale, zero, scheme.weights).detach()
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=form)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    check(folder, meant, exact)


def test_gpt_oss_in_mxfp4_matches_transformers_on_its_own_dequantization(tmp_path):
    folder = checkpoints.save(tmp_path / "plain", "gpt_oss", **checkpoints.FAMILIES["gpt_oss"], intermediate_size=96)
    packed, parts = checkpoints.copy(folder, tmp_path), {}

    def widen(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, columns, rows = tensors[name].shape
            blocks = torch.randint(0, 256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
            parts[name] = blocks, torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
            tensors[name] = mxfp4.convert_moe_packed_tensors(*parts[name]).contiguous()

    def narrow(tensors):
        for name, (blocks, scales) in parts.items():
            del tensors[name]
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}

    checkpoints.edit_tensors(folder, widen)
    checkpoints.edit_tensors(packed, narrow)
    checkpoints.edit_json(packed / "config.json", quantization_config={"quant_method": "mxfp4"})
    expected, backend = checkpoints.expected_logits(folder, TOKENS), CpuBackend("none", 2, ISA)
    assert_logits(model_logits(CpuBackend("exact", 2, ISA), packed, TOKENS), expected, packed)
    assert np.median(np.abs(model_logits(backend, packed, TOKENS) - expected)) < 0.03
    assert len(parts) == 4
    assert not backend.precisions.notices()


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda t: t.pop(f"{DOWN}.qzeros"), f"{DOWN}.qzeros is missing"),
        (lambda t: t.update({f"{DOWN}.qweight": words(7, 128)}), "not 256 codes of 4 or 8 bits"),
        (lambda t: t.update({f"{DOWN}.scales": torch.ones(3, 128)}), rf"{DOWN}.qzeros is \(8, 16\)"),
        (lambda t: t[f"{DOWN}.g_idx"].fill_(-1), "more than its 8 groups"),
        (lambda t: t[f"{DOWN}.scales"].fill_(torch.inf), f"{DOWN} is damaged"),
        (lambda t: t[f"{DOWN}.bias"].fill_(1), f"{DOWN}.bias has no place"),
    ],
)
def test_an_inconsistent_tensor_is_named(folder, edit, named):
    convert(folder, gptq(4, 32), quant_method="gptq", bits=4)
    checkpoints.edit_tensors(folder, edit)
    with pytest.raises(CheckpointError, match=named):
        LLM(folder)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "gptq", "bits": 3}, "bits is 3; supported: 4, 8"),
        ({"quant_method": "awq", "version": "gemv"}, "version is 'gemv'"),
        ({"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}, "format is 'mxfp4"),
        ({"quant_method": "hqq"}, "supported: awq, gptq, fp8"),
    ],
)
def test_an_unsupported_method_is_refused_without_the_weights(folder, config, named):
    (folder / "model.safetensors").unlink()
    checkpoints.edit_json(folder / "config.json", quantization_config=config)
    with pytest.raises(CheckpointError, match=f"{named}.*tokenmill gateway"):
        LLM(folder)


def test_patterns_keep_layers_wide(folder):
    def size(quantization, *patterns):
        return LLM(folder, quantization=quantization, layer_quantization=patterns)._model.plan.weights

    assert size("int4") < size("int4", "*.down_proj=int8") < size("int8") < size("int8", "lm_head=none")
    assert size("int4", "*.v_proj=none") == size("int4", "*.[qkv]_proj=none")
    assert size("int4", "model.layers.0.*=int8", "*_proj=int4") < size("int4", "*_proj=int8") == size("int8")
    exact = model_logits(ReferenceBackend(), folder, TOKENS)
    narrow, mixed = (CpuBackend("int4", 2, ISA, patterns=rules) for rules in ([], [("*.self_attn.*", "none")]))
    errors = [np.linalg.norm(model_logits(backend, folder, TOKENS) - exact) for backend in (narrow, mixed)]
    assert errors[1] < 0.8 * errors[0]
    for rule, fault in (("*.dwon_proj=int8", "first match for no matrix"), ("lm_head", "then =")):
        with pytest.raises(SettingsError, match=fault):
            size("int4", rule)
