"""Brings a model's weights into the CPU backend, through the cache of packed weights."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import xxhash

from tokenmill.backends.cpu import CpuBackend, load_kernels, rounding
from tokenmill.backends.cpu.builds import build_of
from tokenmill.backends.cpu.numa import NumaBackend
from tokenmill.backends.cpu.program import CpuProgram
from tokenmill.checkpoint import Checkpoint, packed
from tokenmill.errors import CheckpointError, SettingsError
from tokenmill.models.decoder import Decoder
from tokenmill.models.drafters.base import DraftNetwork, Target
from tokenmill.models.spec import ModelSpec
from tokenmill.settings import KvDtype
from tokenmill.sizing.limits import Limits
from tokenmill.sizing.parallel import Part
from tokenmill.sizing.topology import UNBOUND, Binding
from tokenmill.telemetry.progress import Progress
from tokenmill.version import __version__
from tokenmill.worker.model_config import ModelConfig
from tokenmill.worker.platforms.base import WeightSize
from tokenmill.worker.platforms.cpu_calibration import calibrate
from tokenmill.worker.speculation.loaded import LoadedDrafter

# Of the progress bar, if calibration follows. That leaves only the tables to be packed at first.
_UNCALIBRATED_SHARE = 0.05


class CpuModel(NamedTuple):
    model_spec: ModelSpec
    program: CpuProgram
    weight_bytes: int
    placement: str
    """What became of the threads and the weights, in words. Empty if there is nothing to say."""
    drafter: LoadedDrafter | None = None


def measure(
    model: ModelConfig,
    checkpoint: Checkpoint,
    model_spec: ModelSpec,
    instruction_set: str,
    part: Part | None = None,
) -> WeightSize:
    """A dry run of loading, which checks every tensor's name and shape but packs nothing."""
    tally = packed.Tally()
    backend = CpuBackend(model.precision, 1, instruction_set, patterns=model.patterns, memory=tally)
    backend.packer.calibrates = bool(model.calibration)
    decoder = Decoder(model_spec, checkpoint.weights(), backend, part)
    if not part:
        backend.precisions.check_patterns()
    drafter_bytes = 0
    if model.drafter and (not part or part.is_last):
        drafter_tally = packed.Tally()
        counting = CpuBackend(model.drafter.precision, 1, instruction_set, memory=drafter_tally)
        model.load_drafter(Target(model_spec=model_spec, checkpoint=checkpoint, decoder=decoder), counting)
        drafter_bytes = drafter_tally.used
    notices = backend.precisions.notices()
    if backend.packer.num_calibrated:
        num_tokens = sum(map(len, model.calibration))
        notices.append(f"Calibration of int4: on {num_tokens:,} tokens, at the first start. --no-calibrate skips it")
    return WeightSize(num_bytes=tally.used + drafter_bytes, notices=notices, drafter_bytes=drafter_bytes)


def load(
    model: ModelConfig,
    limits: Limits,
    threads: int,
    instruction_set: str,
    kv_dtype: KvDtype,
    on_progress: Progress,
    part: Part | None = None,
    binding: Binding = UNBOUND,
) -> CpuModel:
    checkpoint = model.open()
    model_spec = model.read_spec(checkpoint, limits.max_model_len)
    size = measure(model, checkpoint, model_spec, instruction_set, part)
    num_bytes = size.num_bytes - size.drafter_bytes
    check_files = _file_check(checkpoint)
    layers = f" layers {part.layers[0]}-{part.layers[-1]}" if part else ""
    if part and size.drafter_bytes:
        layers += " and embedding"
    # Its own file, so that one quick start does not replace the calibrated weights.
    if model.asks_for_int4 and not model.calibration:
        layers += " uncalibrated"
    packing_share = _UNCALIBRATED_SHARE if model.calibration else 1

    def on_packed(done: float) -> None:
        on_progress(packing_share * done)

    def on_calibrated(done: float) -> None:
        on_progress(packing_share + (1 - packing_share) * done)

    with region_for(model, checkpoint, num_bytes, threads, instruction_set, on_packed, layers) as region:
        backend = NumaBackend(model.precision, threads, instruction_set, kv_dtype, model.patterns, region, check_files)
        binding = _pin(backend, binding)
        backend.packer.calibrates = bool(model.calibration)
        forward = Decoder(model_spec, checkpoint.weights(), backend, part)
        calibrate(backend, checkpoint, model.calibration, on_calibrated)
    placement = binding.describe()
    if binding.places_weights and not region.can_release:
        placement += "; weights not copied to the nodes that read them, as their file on tmpfs would stay in memory too"
    elif binding.places_weights:
        placement += f"; weights copied to the nodes that read them, {backend.place_weights(region)}"

    drafter = None
    if size.drafter_bytes:
        target = Target(model_spec=model_spec, checkpoint=checkpoint, decoder=forward)
        network, drafter_region = _pack_drafter(model, target, size.drafter_bytes, threads, instruction_set)
        program, *passes = backend.compile_together([forward, *network.passes.values()], limits, [drafter_region])
        drafter = LoadedDrafter.of(model_spec, network, passes, limits)
    else:
        program = backend.compile(forward, limits)
    return CpuModel(
        model_spec=model_spec, program=program, weight_bytes=size.num_bytes, placement=placement, drafter=drafter
    )


def _pack_drafter(
    model: ModelConfig, target: Target, num_bytes: int, threads: int, instruction_set: str
) -> tuple[DraftNetwork, packed.Region]:
    """Into a region of its own, so that the target's packed weights serve with or without it."""
    drafter = model.drafter
    assert drafter is not None
    region_context: contextlib.AbstractContextManager[packed.Region]
    if drafter.cached:
        # It may hold some of the target's rows, so it is kept with the target and depends on both.
        stamp = _stamp(target.checkpoint, instruction_set) + _stamp(drafter.open(), instruction_set)
        form = f"{drafter.form} {build_of(instruction_set)} drafter {Path(drafter.path).name}"
        label = packed.Label(model.name, model.commit, form, stamp, num_bytes)
        region_context = packed.cached(label, threads, lambda _: None)
    else:
        region_context = contextlib.nullcontext(packed.private(num_bytes, lambda _: None))
    with region_context as region:
        backend = CpuBackend(drafter.precision, threads, instruction_set, memory=region)
        return model.load_drafter(target, backend), region


def _pin(backend: NumaBackend, binding: Binding) -> Binding:
    """Returns the binding that took effect."""
    if not binding.cores:
        return binding
    try:
        backend.pin(binding)
    except OSError as error:
        refusal = f"the system refuses (sched_setaffinity: {error.strerror})"
        if binding.is_required:
            raise SettingsError(f"--cpu-threads-bind cannot pin threads, as {refusal}.") from None
        return Binding(why_not=refusal)
    return binding


def region_for(
    model: ModelConfig,
    checkpoint: Checkpoint,
    num_bytes: int,
    threads: int,
    instruction_set: str,
    on_progress: Progress,
    variant: str,
) -> contextlib.AbstractContextManager[packed.Region]:
    """`variant` tells apart the parts or uses of a model that are packed differently."""
    if not model.cached:
        return contextlib.nullcontext(packed.private(num_bytes, on_progress))
    form = f"{model.form} {build_of(instruction_set)}{variant}"
    stamp = _stamp(checkpoint, instruction_set)
    if model.calibration:
        stamp += model.calibration_digest + xxhash.xxh32_hexdigest(Path(rounding.__file__).read_bytes())
    return packed.cached(packed.Label(model.name, model.commit, form, stamp, num_bytes), threads, on_progress)


def kernel_file(instruction_set: str) -> Path:
    return Path(str(load_kernels(instruction_set).__file__))


def _file_check(checkpoint: Checkpoint) -> Callable[[], None]:
    """For tables that are read from the checkpoint at each step: raises once a file is not as it is now."""

    def version(path: Path) -> tuple[int, int, int] | None:
        try:
            status = path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    versions = {path: version(path) for path in checkpoint.weight_files()}

    def check() -> None:
        for path, loaded in versions.items():
            if version(path) != loaded:
                raise CheckpointError(f"{path} was changed while in use. This model reads its embeddings from it.")

    return check


def _stamp(checkpoint: Checkpoint, instruction_set: str) -> str:
    """Any write to a file moves its ctime, even one that restores the time of modification."""
    files = [
        (status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(Path.stat, checkpoint.weight_files())
    ]
    facts = repr((__version__, files, checkpoint.config.values)).encode(errors="replace")
    return xxhash.xxh3_128_hexdigest(facts + kernel_file(instruction_set).read_bytes())
