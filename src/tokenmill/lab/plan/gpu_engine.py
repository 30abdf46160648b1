"""An engine such as vLLM or SGLang on GPUs: its memory, its limits and its speed."""

from tokenmill.errors import SettingsError
from tokenmill.kv.spec import BLOCK_SIZE, blocks_for
from tokenmill.lab.plan.hardware import CatalogueGpu
from tokenmill.lab.plan.layout import EngineModel, Layout, MemoryBreakdown
from tokenmill.lab.plan.roofline import FITTED, Constants, Roofline
from tokenmill.lab.plan.subject import Subject
from tokenmill.settings.lab import PlanSettings
from tokenmill.sizing.anatomy import Anatomy
from tokenmill.sizing.parallel import divides_heads

UTILIZATION = 0.9
_GIB = 1 << 30
# Assumed: the driver's context with captured graphs, and the collective library's buffers.
_RUNTIME_BYTES = 3 * _GIB // 2
_COLLECTIVE_BYTES = _GIB // 2
# Assumed: a token's live activations, in widths of the model, and a sequence's 32-bit copies of its logits.
_ACTIVATION_WIDTHS = 12
_LOGIT_COPIES = 2
# A quantized expert is cut between devices only along its blocks of scales.
_SCALE_BLOCKS = {"fp8": 128, "int4": 128}


def fault_of(anatomy: Anatomy, layout: Layout) -> str | None:
    """Why engines cannot split this model that way, if they cannot."""
    ways = layout.tensor_parallel_size
    moe = anatomy.moe
    for mixer in anatomy.mixers:
        if not divides_heads(mixer.num_heads, mixer.num_kv_heads, ways):
            heads = f"{mixer.num_heads} heads"
            if mixer.num_kv_heads > 1:
                heads += f" and {mixer.num_kv_heads} KV heads"
            return f"--tensor-parallel-size {ways} does not divide the model's {heads}."
    if layout.pipeline_parallel_size > anatomy.num_layers:
        return (
            f"--pipeline-parallel-size is {layout.pipeline_parallel_size}, but there are {anatomy.num_layers} layers."
        )
    if layout.expert_parallel and not moe:
        return "--enable-expert-parallel needs a model with experts."
    if layout.expert_parallel and moe and (ways == 1 or moe.num_experts % ways):
        count = moe.num_experts
        return f"--enable-expert-parallel needs a --tensor-parallel-size over 1 that divides {count} experts."
    return None


def cuts_scales(anatomy: Anatomy, layout: Layout) -> bool:
    """Whether tensor parallelism would cut a block of an expert's scales in two, which engines often refuse."""
    block = _SCALE_BLOCKS.get(layout.quantization, 1)
    ways = layout.tensor_parallel_size
    return bool(
        anatomy.moe
        and ways > 1
        and not layout.expert_parallel
        and anatomy.moe.expert.intermediate_size % (block * ways)
    )


def kv_width_of(settings: PlanSettings) -> int:
    if settings.kv_cache_dtype == "fp8":
        return 1
    return 2


def gpu_engine(
    subject: Subject,
    gpu: CatalogueGpu,
    layout: Layout,
    settings: PlanSettings,
    context: int,
    constants: Constants = FITTED,
) -> EngineModel:
    anatomy = subject.anatomy
    ways = layout.tensor_parallel_size
    stages = layout.pipeline_parallel_size
    fault = fault_of(anatomy, layout)
    if fault:
        raise SettingsError(fault)
    precision = subject.precision(layout.quantization)
    weights = subject.weights_bytes(layout.quantization)
    kv_width = kv_width_of(settings)
    large = gpu.memory >= 70 * _GIB
    step_tokens = settings.max_num_batched_tokens or (8192 if large else 2048)
    seqs = min(settings.max_num_seqs or (1024 if large else 256), step_tokens)

    # The fullest stage decides.
    part = -(-anatomy.num_layers // stages) / anatomy.num_layers
    overhead = _RUNTIME_BYTES + _COLLECTIVE_BYTES * (layout.engine_devices > 1)
    overhead += (
        2 * _ACTIVATION_WIDTHS * anatomy.hidden_size * step_tokens + 4 * _LOGIT_COPIES * anatomy.vocab_size * seqs
    )
    own = int(weights * part / ways)
    left = int(gpu.memory * (settings.gpu_memory_utilization or UTILIZATION)) - own - overhead
    memory = MemoryBreakdown(
        total=gpu.memory, weights=own, overhead=overhead, kv=min(left, settings.kv_cache_memory_bytes or left)
    )

    def conversation_bytes(tokens: int) -> int:
        held = blocks_for(tokens) * BLOCK_SIZE
        return max(1, int(part * anatomy.conversation_bytes(held, kv_width, ways, settings.free_windows)))

    roofline = Roofline(anatomy, precision, kv_width, gpu, layout, constants)
    handover = gpu.exchange_rate(2 * layout.engine_devices) * constants.bandwidth_efficiency
    return EngineModel(
        memory=memory,
        weights_bytes=weights,
        kv_bytes_per_token=anatomy.kv_bytes_per_token(kv_width),
        conversation_bytes=conversation_bytes,
        step_seconds=roofline.step_seconds,
        step_bytes=roofline.step_bytes,
        handover_seconds=lambda tokens: constants.request_seconds + conversation_bytes(tokens) / handover,
        context=context,
        max_seqs=seqs,
        max_step_tokens=step_tokens,
        num_microbatches=stages,
        request_seconds=constants.request_seconds,
    )
