"""Quantizes a tiny checkpoint to NVFP4 with compressed-tensors' own code, under each producer's names."""

import json
import re
import shutil

import torch
from compressed_tensors.compressors.nvfp4 import NVFP4PackedCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize

from support import checkpoints

PRODUCERS = ("modelopt", "compressed-tensors")
_SCHEME = preset_name_to_scheme("NVFP4", ["Linear"])
_FP8 = torch.float8_e4m3fn
_MAX_FP4, _MAX_FP8 = 6, 448
# As in NVIDIA's Qwen3.6 release. The rest stays in 16 bits.
_IN_NVFP4 = re.compile(r"lm_head|.*\.(gate|up|down)_proj")
_IN_FP8 = re.compile(r".*\.(in_proj_qkv|in_proj_z|out_proj|[qkv]_proj)")
_NEVER = re.compile(r"mtp\.|.*(visual|vision|audio)")


def to_nvfp4(weight, producer):
    """A module's tensors, and the weights that they stand for."""
    global_scale = (_MAX_FP4 * _MAX_FP8 / weight.abs().max()).reshape(1)
    scales = (weight.unflatten(1, (-1, 16)).abs().amax(2) / _MAX_FP4 * global_scale).to(_FP8).float()
    given = {"weight": weight, "weight_scale": scales, "weight_global_scale": global_scale}
    tensors = NVFP4PackedCompressor.compress(given, _SCHEME)
    values = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape, dtype=torch.float32)
    if producer == "compressed-tensors":
        meant = dequantize(values, scales, args=_SCHEME.weights, global_scale=global_scale, dtype=torch.float32)
        return tensors | {"input_global_scale": torch.tensor([3.0])}, meant
    # ModelOpt packs the same way, and multiplies by the tensor's scale.
    second = 1 / global_scale[0]
    tensors = {"weight": tensors["weight_packed"], "weight_scale": tensors["weight_scale"], "weight_scale_2": second}
    return tensors | {"input_scale": torch.tensor(0.3)}, values * (scales * second).repeat_interleave(16, dim=1)


def to_fp8(weight, producer):
    scale = weight.abs().max() / _MAX_FP8
    codes = (weight / scale).to(_FP8)
    stored_scale = scale if producer == "modelopt" else scale.reshape(1)
    return {"weight": codes, "weight_scale": stored_scale, "input_scale": torch.tensor([0.3])}, codes.float() * scale


def quantize(plain, folder, producer, with_fp8=True):
    """Writes `folder`, and leaves in `plain` the float32 weights that it stands for. Returns those, by module."""
    shutil.copytree(plain, folder, dirs_exist_ok=True)
    quantized, meant, algorithms = {}, {}, {}

    def convert(module, weight):
        if _IN_NVFP4.fullmatch(module):
            convert_one, algorithms[module] = to_nvfp4, "NVFP4"
        elif with_fp8 and _IN_FP8.fullmatch(module):
            convert_one, algorithms[module] = to_fp8, "FP8"
        else:
            quantized[f"{module}.weight"] = weight
            return weight
        tensors, meant[module] = convert_one(weight.float(), producer)
        quantized.update({f"{module}.{key}": tensor.contiguous() for key, tensor in tensors.items()})
        if module.endswith(("k_proj", "v_proj")):
            quantized[f"{module}.{module[-6]}_scale"] = torch.tensor([0.02])
        return meant[module]

    def convert_experts(prefix, roles, stacked):
        """Both producers store each expert's matrices apart."""
        experts = []
        for expert, matrix in enumerate(stacked):
            parts = zip(roles, matrix.chunk(len(roles)), strict=True)
            experts.append(torch.cat([convert(f"{prefix}.{expert}.{role}", part) for role, part in parts]))
        return torch.stack(experts)

    def edit(tensors):
        for name, tensor in tensors.items():
            prefix, _, last = name.rpartition(".")
            if _NEVER.match(name) or tensor.ndim < 2:
                quantized[name] = tensor
            elif prefix.endswith(".experts"):
                roles = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
                tensors[name] = convert_experts(prefix, roles, tensor)
            elif last == "weight":
                tensors[name] = convert(prefix, tensor)
            else:
                quantized[name] = tensor

    def replace(tensors):
        tensors.clear()
        tensors.update(quantized)

    checkpoints.edit_tensors(plain, edit)
    checkpoints.edit_tensors(folder, replace)
    checkpoints.edit_json(folder / "config.json", quantization_config=_config(producer, algorithms))
    return meant


def move_to_hf_quant_config(folder):
    """As ModelOpt's earlier releases have it."""
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    own = {"producer": config.pop("producer"), "quantization": {"group_size": 16, "exclude_modules": []} | config}
    del own["quantization"]["quant_method"]
    (folder / "hf_quant_config.json").write_text(json.dumps(own))
    checkpoints.edit_json(folder / "config.json", "quantization_config")


def _config(producer, algorithms):
    is_mixed = "FP8" in algorithms.values()
    if producer == "modelopt":
        config = {
            "quant_method": "modelopt",
            "quant_algo": "NVFP4",
            "producer": {"name": "modelopt", "version": "0.45"},
        }
        if is_mixed:
            layers = {module: {"quant_algo": algorithm} for module, algorithm in algorithms.items()}
            config |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
        return config

    def group(algorithm, form):
        targets = [module for module, own in algorithms.items() if own == algorithm]
        return preset_name_to_scheme(algorithm, targets).model_dump(mode="json") | {"format": form}

    groups = {"group_0": group("NVFP4", "nvfp4-pack-quantized")}
    if is_mixed:
        groups["group_1"] = group("FP8", "float-quantized")
    form = "mixed-precision" if is_mixed else "nvfp4-pack-quantized"
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}
