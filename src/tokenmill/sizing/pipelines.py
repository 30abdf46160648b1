"""Estimates of the memory that a pipeline and its server need, apart from open requests."""

from tokenmill.models.spec import ModelSpec
from tokenmill.settings.media import MediaSettings
from tokenmill.settings.tasks import Task
from tokenmill.sizing.memory import MIB, PROCESS_BYTES
from tokenmill.sizing.model_bytes import working_bytes

# A text is embedded in one step, whose activations grow with its length.
USUAL_CONTEXT = 8192
# The libraries, one batch's activations, and one file being decoded.
_RUNNING: dict[Task, int] = {"speak": 512 * MIB, "generate": 1024 * MIB, "transcribe": 1536 * MIB}
_DIFFUSING = 2048 * MIB
_CUDA_CONTEXT_BYTES = 512 * MIB


def pooled_bytes(model: ModelSpec, weights: int, step_tokens: int, threads: int) -> int:
    # Two float32 rows for each token pass between Python and the kernels.
    passed_bytes = 8 * model.hidden_size * step_tokens
    return PROCESS_BYTES + weights + working_bytes(model, step_tokens, 0, threads) + passed_bytes


def adapter_bytes(task: Task, file_bytes: int) -> int:
    """Another library allocates as it goes, so this is no bound."""
    return _RUNNING.get(task, _DIFFUSING) + file_bytes


def vision_bytes(tower_bytes: int, settings: MediaSettings) -> int:
    return adapter_bytes("generate", tower_bytes) + settings.image_cache_bytes


def vision_gpu_bytes(host_bytes: int, settings: MediaSettings) -> int:
    """From `vision_bytes`. On a GPU the tower is in 16 bits, and its process has a CUDA context of its own."""
    tower_bytes = host_bytes - vision_bytes(0, settings)
    return _CUDA_CONTEXT_BYTES + tower_bytes // 2
