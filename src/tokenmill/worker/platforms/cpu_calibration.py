"""Calibrates a model's int4 weights, as they are first packed."""

from collections.abc import Sequence

from tokenmill.backends.cpu import CpuBackend
from tokenmill.backends.cpu.calibration import Calibration
from tokenmill.checkpoint import Checkpoint, read_model_spec
from tokenmill.kv.layout import CacheConfig
from tokenmill.models.decoder import Decoder
from tokenmill.models.loader import blaming
from tokenmill.telemetry.progress import Progress


class WholeRowsDecoder(Decoder):
    trims_early = False


def calibrate(
    backend: CpuBackend, checkpoint: Checkpoint, sequences: Sequence[Sequence[int]], on_progress: Progress
) -> None:
    """Fills the matrices that `backend` has deferred. A pipeline's stage runs the layers before its own as well."""
    if not backend.packer.deferred:
        return
    # Not the spec for the served context, whose rope may differ: the packed file serves every --max-model-len.
    model_spec = read_model_spec(checkpoint)
    calibration = Calibration(backend, sequences, blaming)
    stand_in = WholeRowsDecoder(model_spec, checkpoint.weights(), calibration)
    cache_config = CacheConfig.of(model_spec.cache_specs, model_spec.max_model_len, use_windows=False)
    calibration.run(stand_in, cache_config, on_progress)
