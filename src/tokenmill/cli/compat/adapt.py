"""Settles the flags whose meaning depends on the model or the machine."""

from tokenmill.checkpoint import Checkpoint, read_model_spec
from tokenmill.checkpoint.gguf import Gguf
from tokenmill.checkpoint.options import LoadOptions
from tokenmill.checkpoint.tasks import task_of
from tokenmill.cli.compat.flag import Translation
from tokenmill.cli.compat.vllm import STORED_METHODS
from tokenmill.errors import SettingsError
from tokenmill.models.vision import processor_class_of
from tokenmill.settings import ServeSettings, tasks
from tokenmill.worker.platforms import select_platform
from tokenmill.worker.platforms.cpu import CpuPlatform

_PRECISIONS = ("quantization", "kv_cache_dtype")
# Qwen3-VL's and Qwen3.5's, for a GGUF file, whose config does not have them.
_PATCH_SIZE = 16
_MERGE_SIZE = 2


def adapt(settings: ServeSettings, translation: Translation, checkpoint: Checkpoint) -> ServeSettings:
    if "stored_method" in translation.deferred:
        _check_stored_method(translation, checkpoint)
    pools, translation.place = translation.deferred.get("pools", (False, ""))
    if pools and task_of(checkpoint) == "generate":
        translation.set("convert", "embed")

    task = task_of(checkpoint, translation.values.get("convert", "auto"))
    if task == "generate":
        if "context_is_ceiling" in translation.deferred:
            _limit_context(settings, translation, checkpoint)
        _adapt_media(settings, translation, checkpoint)
        _adapt_to_device(settings, translation, checkpoint)
    else:
        unused = translation.values.keys() - tasks.SETTINGS[task]
        _drop_optional(translation, unused, f"It has no effect on {tasks.NOUNS[task]}.")
    return ServeSettings.parse(translation.values, translation.places)


def _drop_optional(translation: Translation, names: set[str] | frozenset[str], reason: str) -> None:
    places = []
    for name in sorted(names & translation.optional & translation.values.keys()):
        translation.unset(name)
        places.append(translation.places[name])
    for place in dict.fromkeys(places):
        translation.ignore(reason, place)


def _check_stored_method(translation: Translation, checkpoint: Checkpoint) -> None:
    named, place = translation.deferred["stored_method"]
    if isinstance(checkpoint, Gguf):
        stored = "gguf"
    else:
        stored = checkpoint.config.section("quantization_config").text("quant_method", "").lower()
    if not stored.startswith(STORED_METHODS[named]):
        raise SettingsError(
            f"{place}: {named} names how a checkpoint is stored, but this one is {stored or 'not quantized'}. "
            "Leave the flag out, or quantize at load with int8, int4 or fp8."
        )
    translation.ignore(f"The checkpoint says that it is {stored}.", place)


def _limit_context(settings: ServeSettings, translation: Translation, checkpoint: Checkpoint) -> None:
    _, place = translation.deferred["context_is_ceiling"]
    limit = read_model_spec(LoadOptions.of(settings).apply(checkpoint)).max_model_len
    if translation.places["max_model_len"] == place and (settings.max_model_len or 0) > limit:
        translation.values["max_model_len"] = limit
        translation.note(f"lowered to the model's {limit:,} tokens.", place)


def _adapt_media(settings: ServeSettings, translation: Translation, checkpoint: Checkpoint) -> None:
    processor = processor_class_of(checkpoint.config)
    if "max_pixels" in translation.deferred:
        max_pixels, translation.place = translation.deferred["max_pixels"]
        vision = checkpoint.config.section("vision_config")
        if processor and not checkpoint.config.text("model_type").startswith("qwen"):
            raise SettingsError(f"{translation.place}: max_pixels is for Qwen's models. See --max-image-tokens.")
        token_edge = vision.count("patch_size", _PATCH_SIZE) * vision.count("spatial_merge_size", _MERGE_SIZE)
        translation.set("max_image_tokens", max_pixels // token_edge**2, is_optional=True)

    # A file that was named must be used or refused.
    limits = tasks.SEEING - {"mmproj"}
    if not processor or settings.language_model_only or settings.has_random_weights or tasks.missing_extra("generate"):
        _drop_optional(translation, limits, "This server reads only text.")
    elif not processor.takes_video:
        _drop_optional(translation, {"video_frames"}, "This model takes no video.")
    elif "room_for_videos" in translation.deferred:
        # Here, each frame of a video counts as an image.
        (num_images, num_videos), translation.place = translation.deferred["room_for_videos"]
        translation.set("max_images", num_images + num_videos * settings.video_frames)


def _adapt_to_device(settings: ServeSettings, translation: Translation, checkpoint: Checkpoint) -> None:
    """A GPU's settings do not ask for a GPU, so a command that was written for one also runs without."""
    values = translation.values
    places = translation.places
    for_gpu = {name for name in _PRECISIONS if values.get(name) == "fp8"}
    for_gpu |= values.keys() & {"gpu_memory_utilization", "dtype"}
    if not for_gpu or settings.simulate:
        return
    platform = select_platform(ServeSettings.parse({name: values[name] for name in values.keys() - for_gpu}, places))

    if not platform.is_gpu:
        reason = f"The engine runs on the CPU, as {platform.reason}. There, --max-memory-bytes limits memory."
        _drop_optional(translation, {"gpu_memory_utilization"}, reason)
    if not isinstance(platform, CpuPlatform):
        return
    if values.get("quantization") == "fp8" and checkpoint.quantization:
        translation.unset("quantization")
        translation.ignore(f"The checkpoint is {checkpoint.quantization} already.", places["quantization"])
    for name in _PRECISIONS:
        if values.get(name) == "fp8":
            values[name] = "int8"
            translation.note("int8 is used, which is the cpu backend's 8-bit type.", places[name])
    if settings.dtype != "auto":
        translation.unset("dtype")
        text = "the cpu backend computes in float32."
        if settings.quantization == "auto":
            values["quantization"] = "none"
            text += " The weights keep their stored precision (--quantization none). Without the flag it may be faster."
        translation.note(text, places["dtype"])
