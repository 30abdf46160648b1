"""Decides whether a server takes images, and finds the model's vision tower. Text never depends on either."""

from dataclasses import dataclass, replace

from tokenmill.checkpoint.folder import Folder
from tokenmill.checkpoint.gguf import Gguf
from tokenmill.checkpoint.gguf.mmproj import Mmproj
from tokenmill.checkpoint.source import Source
from tokenmill.checkpoint.towers import IMAGE_SETTINGS, TEXT_ONLY_HINT, FolderTower, TowerFiles
from tokenmill.errors import CheckpointError, HubAwayError, SettingsError
from tokenmill.models.spec import ModelSpec
from tokenmill.models.vision import ImageProcessor, processor_class_of, read_processor
from tokenmill.settings import EngineSettings, ServeSettings
from tokenmill.settings.media import MediaSettings
from tokenmill.settings.tasks import SEEING, missing_extra, refuse_unused
from tokenmill.sizing.pipelines import vision_bytes
from tokenmill.text.tokenizer import Tokenizer

# It stands in for an image token that the model has no embedding for, as in some of Gemma 3's files.
_PADDING = "<pad>"


class _TextOnly(Exception):
    """Its message says why, and what to do."""


@dataclass(frozen=True)
class Vision:
    """All that a server needs to take images."""

    processor: ImageProcessor
    tower: TowerFiles
    image_token_id: int
    is_bidirectional: bool
    num_bytes: int
    """For the memory plan."""


@dataclass(frozen=True)
class VisionSupport:
    vision: Vision | None = None
    refusal: str | None = None
    """Why a model of a vision family is served as text only."""

    @property
    def num_bytes(self) -> int:
        return self.vision.num_bytes if self.vision else 0

    def describe(self) -> list[str]:
        if self.refusal:
            return [f"Images: refused, as {self.refusal}"]
        if self.vision and isinstance(self.vision.tower, Mmproj):
            return [f"Vision tower: {self.vision.tower.path}"]
        return []


def find_vision(settings: EngineSettings, source: Source, model_spec: ModelSpec, tokenizer: Tokenizer) -> VisionSupport:
    """Before any weight is downloaded. Only a server encodes images."""
    if not isinstance(settings, ServeSettings) or settings.simulate:
        return VisionSupport()
    unused = MediaSettings.model_fields.keys() - {"language_model_only"}
    if not processor_class_of(source.checkpoint.config):
        refuse_unused(settings, unused, "a language model that reads only text")
        return VisionSupport()
    refuse_unused(settings, unused - SEEING, "a language model")
    try:
        vision = _read_vision(settings, source, model_spec, tokenizer)
    except _TextOnly as reason:
        return _text_only(settings, str(reason))
    if not vision.processor.takes_video:
        refuse_unused(settings, ["video_frames", "max_media_seconds"], "this model, which takes no video")
    return VisionSupport(vision=vision)


def fetch_tower(settings: EngineSettings, source: Source, support: VisionSupport) -> VisionSupport:
    """Once the language model's weights are here."""
    if support.vision is None:
        return support
    tower = support.vision.tower
    if isinstance(tower, FolderTower) and not tower.has_weights:
        return _text_only(settings, "the checkpoint has no vision tower. Download a copy that has one")
    if isinstance(tower, Mmproj):
        try:
            source.fetch_file(tower.path)
        except HubAwayError as error:
            return _text_only(settings, f"its mmproj file is not downloaded. {error}".rstrip("."))
        tower.check_whole()
    return support


def find_mmproj(source: Source, model_spec: ModelSpec) -> Mmproj | None:
    """The one that a server would take, if any."""
    try:
        return _find_mmproj(source, model_spec)
    except _TextOnly:
        return None


def _text_only(settings: EngineSettings, reason: str) -> VisionSupport:
    refuse_unused(settings, SEEING, f"a language model that reads only text, as {reason}")
    return VisionSupport(refusal=reason)


def _read_vision(settings: ServeSettings, source: Source, model_spec: ModelSpec, tokenizer: Tokenizer) -> Vision:
    if settings.language_model_only:
        raise _TextOnly("the server was started with --language-model-only")
    if settings.has_random_weights:
        raise _TextOnly("--load-format dummy makes no vision tower")
    missing = missing_extra("generate")
    if missing:
        raise _TextOnly(f"they need {missing}")

    tower = _find_tower(settings, source, model_spec)
    try:
        processor = read_processor(tower).with_settings(settings)
    except CheckpointError as error:
        raise CheckpointError(f"{error} {TEXT_ONLY_HINT}") from None

    if tokenizer.added_id(processor.placeholder) is None:
        raise _TextOnly(f"the model's tokenizer has no {processor.placeholder}")
    image_token_id = tokenizer.added_id(processor.image_token)
    if image_token_id is None or image_token_id >= model_spec.vocab_size:
        image_token_id = tokenizer.added_id(_PADDING)
        if image_token_id is None:
            raise _TextOnly(f"the model's vocabulary has no {processor.image_token}")
        tokenizer.protect([_PADDING])
        processor = replace(processor, image_token=_PADDING)

    is_bidirectional = any(attention.bidirectional_images for attention in model_spec.attentions)
    if is_bidirectional and processor.max_tile_tokens > settings.max_num_batched_tokens:
        raise _TextOnly(
            f"this model computes all of an image's {processor.max_tile_tokens} tokens in one step. "
            f"Raise --max-num-batched-tokens to at least {processor.max_tile_tokens}"
        )
    return Vision(
        processor=processor,
        tower=tower,
        image_token_id=image_token_id,
        is_bidirectional=is_bidirectional,
        num_bytes=vision_bytes(processor.tower_bytes, settings),
    )


def _find_tower(settings: ServeSettings, source: Source, model_spec: ModelSpec) -> TowerFiles:
    checkpoint = source.checkpoint
    if not isinstance(checkpoint, Folder):
        if not settings.mmproj:
            return _find_mmproj(source, model_spec)
        mmproj = source.open_mmproj(source.named_mmproj(settings.mmproj))
        _check_belongs(mmproj, source, model_spec)
        return mmproj

    if settings.mmproj:
        raise SettingsError("--mmproj has no effect on safetensors, which hold their own vision tower.")
    tower = FolderTower(checkpoint)
    if not tower.is_configured:
        raise _TextOnly("this is the language model alone. Download the whole model")
    if not tower.has_image_settings:
        raise _TextOnly(f"the model has no {IMAGE_SETTINGS}. Download that to {checkpoint.path}")
    return tower


def _find_mmproj(source: Source, model_spec: ModelSpec) -> Mmproj:
    """A folder may hold several models' files, so one that does not fit is passed over."""
    paths = source.mmproj_paths()
    faults = []
    # What is here already comes first, so that a start does not wait for the network.
    for is_here in (True, False):
        fitting = []
        for path in paths:
            if path.exists() != is_here:
                continue
            try:
                mmproj = source.open_mmproj(path)
                _check_belongs(mmproj, source, model_spec)
                fitting.append(mmproj)
            except HubAwayError as error:
                raise _TextOnly(f"its mmproj file is not downloaded. {error}".rstrip(".")) from None
            except CheckpointError as error:
                faults.append(str(error))
        if fitting:
            return _choose(fitting, source)
    advice = "Download this model's mmproj file to the same folder, or name it with --mmproj"
    if faults:
        raise _TextOnly(f"no mmproj file beside the model fits it. {faults[0]} {advice}")
    raise _TextOnly(f"there is no mmproj file beside the model. {advice}")


def _choose(fitting: list[Mmproj], source: Source) -> Mmproj:
    """The smallest of those that are not quantized. Shapes cannot tell two releases of one size apart."""
    assert isinstance(source.checkpoint, Gguf)
    own = [mmproj for mmproj in fitting if mmproj.model_name == source.checkpoint.name]
    if not own and len({mmproj.model_name for mmproj in fitting}) > 1:
        names = " or ".join(mmproj.path.name for mmproj in fitting)
        raise _TextOnly(f"its mmproj file could be {names}. Name it with --mmproj")
    return min(own or fitting, key=lambda mmproj: (mmproj.is_quantized, mmproj.file_bytes, mmproj.path))


def _check_belongs(mmproj: Mmproj, source: Source, model_spec: ModelSpec) -> None:
    model_type = source.checkpoint.config.text("model_type").removesuffix("_text")
    if model_type not in mmproj.language_models:
        raise CheckpointError(f"{mmproj.path} is a tower of {mmproj.model_type}, but the model is {model_type}.")
    if mmproj.output_width != model_spec.hidden_size:
        raise CheckpointError(
            f"{mmproj.path} is for a hidden size of {mmproj.output_width}, but the model's is {model_spec.hidden_size}."
        )
    num_deepstack_layers = len(mmproj.config.section("vision_config").items("deepstack_visual_indexes"))
    if num_deepstack_layers != model_spec.num_deepstack_layers:
        raise CheckpointError(
            f"{mmproj.path} has {num_deepstack_layers} DeepStack layers, "
            f"but the model takes {model_spec.num_deepstack_layers}."
        )
