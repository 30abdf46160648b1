"""Compiles, for the GPU given, every Triton kernel that real models' shapes launch. Nothing is run."""

import json
import sys
from dataclasses import replace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from tokenmill.backends.ops import AttentionLayer, Linear, MoEWeights, Update
from tokenmill.backends.step import Chunk, Sampling
from tokenmill.backends.torch.backend import TorchBackend
from tokenmill.backends.torch.forms import Forms
from tokenmill.backends.torch.fused.rows import to_fp8
from tokenmill.models.rope import Rope
from tokenmill.models.spec import SILU
from tokenmill.sizing.limits import Limits
from tokenmill.stored import Stored, mxfp4

CAPABILITY = int(sys.argv[1])
shared = {}


def compile_instead(kernel, *arguments, grid, warmup, **options):
    given = dict(zip(kernel.params, arguments, strict=True))
    constants = {param.name: value for param, value in given.items() if param.is_constexpr or value is None}
    signature = {param.name: "constexpr" if param.name in constants else mangle_type(v) for param, v in given.items()}
    aligned = {(param.num,): [["tt.divisibility", 16]] for param, v in given.items() if isinstance(v, torch.Tensor)}
    source = ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", CAPABILITY, 32), options=options)
    assert compiled.asm["cubin"]
    shared[kernel.__name__] = max(shared.get(kernel.__name__, 0), compiled.metadata.shared)
    # What was not computed is then at least a valid index.
    for tensor in (arguments[4],) if kernel.__name__ == "_draw" else ():
        tensor.zero_()


def weights(rows, columns, scheme="float32"):
    def read(at):
        if scheme == "mxfp4":
            return mxfp4(np.zeros((len(at), columns), np.uint8), np.ones((len(at), columns // 32), np.uint8))
        return np.ones((len(at), columns), np.float32)

    return Stored("", rows, columns, scheme, read)


def launch(head_size, heads, precision, kv, scheme, is_gemma4=False):
    on = TorchBackend(Forms(precision, (), True), "cpu", "bfloat16", kv, True)
    table, head = (on.matrix(Linear([weights(9000, 256)]), sensitive=True) for _ in range(2))
    narrow = TorchBackend(Forms("int4", (), True), "cpu", "bfloat16", kv, True)
    qkv, back = (
        narrow.matrix(Linear([weights((heads + (2 if is_gemma4 else 4)) * head_size, 256)])),
        narrow.matrix(Linear([weights(256, heads * head_size)])),
    )
    norm, small, part = on.norm(np.ones(256), 1e-6), on.norm(np.ones(head_size), 1e-6), weights(256, 256, scheme)
    matrices = on.expert_matrices(
        Linear([weights(3, 256)]), [Linear([part] * 2, [np.ones(256)] * 2)] * 3, [Linear([part])] * 3, SILU
    )
    layer, rope = (
        AttentionLayer(
            cache_index=0,
            num_heads=heads,
            num_kv_heads=2,
            head_size=head_size,
            scale=0.1,
            window=128,
            query_norm=small,
            key_norm=small,
            sinks=np.ones(heads, np.float32),
        ),
        Rope(np.ones(head_size // 2, np.float32)),
    )
    moe = MoEWeights(*matrices, 2, True)
    if is_gemma4:
        layer = replace(layer, value_norm=small, k_equals_v=True, bidirectional_images=True, sinks=None)
        moe = replace(moe, expert_scales=(1.0, 2.0, 3.0))
    reader = replace(layer, stores_kv=False)

    def forward(ops):
        x = ops.add_norm(ops.embed(table), ops.zeros(256), norm, Update(norm))
        queries = ops.rope_and_store(ops.linear(x, qkv), ops.rope_angles(rope), layer)
        # The variant for a layer that reads another's KV.
        ops.rope_and_store(ops.zeros(layer.query_width), ops.rope_angles(rope), reader)
        x = ops.linear(ops.attend(queries, layer), back)
        return ops.linear(ops.select_logit_rows(ops.experts(x, moe)), head)

    program = on.compile(forward, Limits(128, 1, 128, 1, 8))
    for start, end in ((0, 100), (100, 101)):
        program.run([Chunk(0, [0] * end, end, start, end, 1, list(range(8)), Sampling())])


JITFunction.run = compile_instead
launch(128, 8, "none", "bfloat16", "float32")
launch(512, 32, "none", "bfloat16", "float32", is_gemma4=True)
if CAPABILITY >= 89:
    launch(64, 16, "fp8", "fp8", "float32")
    to_fp8(torch.zeros(1, 4096, dtype=torch.bfloat16))
else:
    launch(256, 4, "none", "bfloat16", "mxfp4")
print(json.dumps(shared))
