"""The commands that start a layout."""

import json
import shlex

from tokenmill.escaping import escaped
from tokenmill.lab.plan.cpu_engine import SHARED_SETTINGS
from tokenmill.lab.plan.gpu_engine import UTILIZATION
from tokenmill.lab.plan.hardware import CPU
from tokenmill.lab.plan.layout import EngineModel, Layout
from tokenmill.lab.plan.subject import Subject
from tokenmill.settings.lab import PlanSettings
from tokenmill.sizing.parallel import tensor_fault

_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
# A flag is left out if its value is None or False.
Flags = dict[str, object]


def _line(words: list[str], flags: Flags) -> str:
    for flag, value in flags.items():
        option = f"--{flag.replace('_', '-')}"
        if value is True:
            words = [*words, option]
        elif value is not None and value is not False:
            words = [*words, option, str(value)]
    return escaped(shlex.join(words))


def _over_one(count: int) -> int | None:
    if count > 1:
        return count
    return None


def _tokenmill(subject: Subject, layout: Layout, engine: EngineModel, settings: PlanSettings, per_node: int) -> str:
    flags: Flags = {"revision": subject.revision, "max_model_len": settings.max_model_len}
    if layout.gpu == CPU:
        flags |= {"quantization": layout.quantization, "kv_cache_memory_bytes": engine.memory.kv}
        flags |= settings.model_dump(include=set(SHARED_SETTINGS), exclude_defaults=True)
    else:
        flags["device"] = "cuda"
        if layout.quantization == "fp8":
            flags["quantization"] = "fp8"
        if settings.kv_cache_dtype == "fp8":
            flags["kv_cache_dtype"] = "fp8"
    flags |= {
        "tensor_parallel_size": _over_one(layout.tensor_parallel_size),
        "pipeline_parallel_size": _over_one(layout.pipeline_parallel_size),
        "enable_expert_parallel": layout.expert_parallel,
        "distributed_executor_backend": layout.engine_devices > per_node and "ray",
    }
    roles = _ROLES if layout.split else (None,)
    return "\n".join(_line(["tokenmill", "serve", subject.name], flags | {"role": role}) for role in roles)


def _is_served(subject: Subject, layout: Layout) -> bool:
    """Whether Tokenmill's own engine takes that model, hardware and layout."""
    model = subject.served
    if isinstance(model, str) or (subject.is_quantized and layout.gpu != CPU):
        return False
    tp_size = layout.tensor_parallel_size
    is_grouped = subject.stored.name == "int4"
    if tp_size > 1 and tensor_fault(model, tp_size, layout.expert_parallel, is_grouped):
        return False
    return layout.gpu == CPU or (layout.quantization in ("bf16", "fp8") and not layout.gpu.startswith("mi"))


def commands(
    subject: Subject, layout: Layout, engine: EngineModel, settings: PlanSettings, per_node: int
) -> dict[str, str]:
    """For one engine of each kind, with a line for each role under a split."""
    is_served = _is_served(subject, layout)
    ours = {}
    if is_served:
        ours = {"tokenmill": _tokenmill(subject, layout, engine, settings, per_node)}
    if layout.gpu == CPU:
        return ours
    loads = subject.loads_as(layout.quantization)
    if loads:
        model = subject.name
    else:
        model = f"{layout.quantization.upper()}_CHECKPOINT"
    tp_size = _over_one(layout.tensor_parallel_size)
    pp_size = _over_one(layout.pipeline_parallel_size)
    nodes = _over_one(-(-layout.engine_devices // per_node))
    has_fp8_kv = settings.kv_cache_dtype == "fp8"
    both: Flags = {
        "revision": subject.revision if loads else None,
        "quantization": layout.quantization if loads and layout.quantization != subject.stored.name else None,
        "nnodes": nodes,
        "node_rank": nodes and "NODE_RANK",
    }
    vllm: Flags = {
        "master_addr": nodes and "FIRST_NODE",
        "tensor_parallel_size": tp_size,
        "pipeline_parallel_size": pp_size,
        "enable_expert_parallel": layout.expert_parallel,
        "kv_cache_dtype": has_fp8_kv and "fp8",
        "max_model_len": engine.context,
        "max_num_seqs": engine.max_seqs,
        "max_num_batched_tokens": engine.max_step_tokens,
        "gpu_memory_utilization": settings.gpu_memory_utilization or UTILIZATION,
        "kv_cache_memory_bytes": settings.kv_cache_memory_bytes and engine.memory.kv,
        "disable_hybrid_kv_cache_manager": not settings.free_windows,
    }
    sglang: Flags = {
        "dist_init_addr": nodes and "FIRST_NODE:29500",
        "tp_size": tp_size,
        "pp_size": pp_size,
        "ep_size": layout.expert_parallel and tp_size,
        "kv_cache_dtype": has_fp8_kv and "fp8_e4m3",
        "context_length": engine.context,
        "max_running_requests": engine.max_seqs,
        "chunked_prefill_size": engine.max_step_tokens,
        # SGLang's share covers only weights and KV.
        "mem_fraction_static": f"{(engine.memory.weights + engine.memory.kv) / engine.memory.total:.2f}",
        "enable_metrics": True,
    }
    lines: dict[str, list[str]] = {"vllm": [], "sglang": []}
    for role in _ROLES if layout.split else (None,):
        transfer = role and json.dumps({"kv_connector": "NixlConnector", "kv_role": _ROLES[role]})
        lines["vllm"].append(_line(["vllm", "serve", model], both | vllm | {"kv_transfer_config": transfer}))
        start = ["python", "-m", "sglang.launch_server", "--model-path", model]
        lines["sglang"].append(_line(start, both | sglang | {"disaggregation_mode": role}))
    return {name: "\n".join(each) for name, each in lines.items()} | ours
