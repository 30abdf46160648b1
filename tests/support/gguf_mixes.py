"""What scripts/check_gguf.py needs for files of the small types, and for NVFP4."""

import gguf
import numpy as np

from support import checkpoints, nvfp4

MIXES = ("IQ4_XS", "IQ4_NL", "Q3_K_M", "IQ3_M", "IQ3_XXS", "Q2_K", "IQ2_M", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S")
# As in dynamic mixes, matrices that share an input differ in type. The keys are regular expressions.
_TYPES_BY_TENSOR = {
    "attn_qkv": "iq3_s",
    "attn_gate": "iq4_xs",
    "ssm_alpha": "iq4_nl",
    "ssm_beta": "q8_0",
    "ssm_out": "q3_k",
    r"attn_q\.": "iq3_xxs",
    r"attn_k\.": "q2_k",
    r"attn_v\.": "f16",
    "ffn_gate_exps": "iq4_xs",
    "ffn_up_exps": "q3_k",
    "ffn_down_exps": "iq4_nl",
    "ffn_gate_shexp": "iq2_xs",
    "ffn_up_shexp": "iq2_xxs",
    "ffn_down_shexp": "iq1_m",
}


def with_importance(converted, mix):
    """llama-quantize makes the smallest types only with an importance matrix. Any will do."""
    path = converted.with_name("importance.gguf")
    if not path.exists():
        _write_importance(converted, path)
    return ("--imatrix", str(path))


def by_tensor(converted, mix):
    flags = [flag for name, kind in _TYPES_BY_TENSOR.items() for flag in ("--tensor-type", f"{name}={kind}")]
    return (*with_importance(converted, mix), "--token-embedding-type", "q8_0", *flags)


def in_nvfp4(save, producer):
    """The arguments of a `Case` whose checkpoint is that of `save`, in NVFP4 and FP8."""

    def plain_beside(folder):
        return folder.with_name("plain")

    def save_quantized(folder, llama_cpp):
        plain_beside(folder).mkdir()
        save(plain_beside(folder), llama_cpp)
        nvfp4.quantize(plain_beside(folder), folder, producer)

    def expected_logits(folder, tokens):
        return checkpoints.expected_logits(plain_beside(folder), tokens)

    return {"save": save_quantized, "expected_logits": expected_logits, "is_quantized": True, "mixes": ()}


def _write_importance(converted, path):
    out = gguf.GGUFWriter(path, "")
    out.add_string("general.type", "imatrix")
    out.add_array("imatrix.datasets", ["random"])
    out.add_uint32("imatrix.chunk_count", 1)
    out.add_uint32("imatrix.chunk_size", 1)
    rng = np.random.default_rng(0)
    for tensor in gguf.GGUFReader(converted).tensors:
        if tensor.data.ndim > 1:
            num_experts = len(tensor.data) if tensor.data.ndim == 3 else 1
            squares = rng.uniform(0.5, 2, (num_experts, tensor.data.shape[-1]))
            out.add_tensor(f"{tensor.name}.in_sum2", squares.astype(np.float32))
            out.add_tensor(f"{tensor.name}.counts", np.ones((num_experts, 1), np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
