"""The I/O around `resolve`: reads a model's small files, looks at the machine, and downloads the weights."""

import contextlib
import importlib.util
import json
import random
from dataclasses import dataclass, replace

import msgspec

from tokenmill.checkpoint import read_model_spec
from tokenmill.checkpoint.defaults import read_defaults
from tokenmill.checkpoint.dummy import Dummy
from tokenmill.checkpoint.gguf import Gguf
from tokenmill.checkpoint.options import LoadOptions
from tokenmill.checkpoint.source import Source
from tokenmill.errors import CheckpointError, DoesNotFitError, SettingsError
from tokenmill.frontend.calibration import describe_skipped_calibration, why_uncalibrated, with_calibration
from tokenmill.frontend.fit import Remedies
from tokenmill.frontend.grammar_checker import GrammarChecker
from tokenmill.frontend.mtp_support import (
    check_context_left,
    describe_left_out,
    describe_unusable_head,
    find_mtp_head,
    wants_mtp,
)
from tokenmill.frontend.resolve import ModelInfo, resolve
from tokenmill.frontend.served_model import ServedModel
from tokenmill.frontend.simulation_script import read_simulation
from tokenmill.frontend.vision_support import fetch_tower, find_vision
from tokenmill.kv.disk_folder import DiskFolder
from tokenmill.models.drafters import read_drafter_spec
from tokenmill.models.spec import DrafterSpec, ModelSpec
from tokenmill.models.vision import processor_class_of
from tokenmill.settings import EngineSettings, Quantization
from tokenmill.sizing.host import Allowance, free_memory, usable_threads
from tokenmill.sizing.memory import MemoryPlan, block_bytes_of, format_bytes
from tokenmill.sizing.model_bytes import weight_bytes
from tokenmill.sizing.parallel import Part, split_model
from tokenmill.text.grammar.rules import SPECIAL, Lexicon
from tokenmill.text.prompts import PromptEncoder
from tokenmill.text.template import ChatTemplate
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.worker.config import EngineConfig
from tokenmill.worker.model_config import ModelConfig
from tokenmill.worker.platforms import select_platform
from tokenmill.worker.platforms.base import Budget, Platform, WeightSize


@dataclass(frozen=True)
class _Model:
    """The target model or the draft model."""

    source: Source
    model_spec: ModelSpec
    config: ModelConfig
    drafter_source: Source | None = None
    """Of a drafter that reads this model's hidden states or KV."""

    def calibrated(self, tokenizer: Tokenizer) -> "_Model":
        return replace(self, config=with_calibration(self.config, self.model_spec, tokenizer))

    def with_drafter(self, source: Source, spec: DrafterSpec, config: ModelConfig) -> "_Model":
        return replace(
            self,
            model_spec=replace(self.model_spec, drafter=spec),
            config=msgspec.structs.replace(self.config, drafter=config),
            drafter_source=source,
        )


@dataclass(frozen=True)
class _Resolved:
    config: EngineConfig
    plan: MemoryPlan
    target: _Model
    target_size: WeightSize


def prepare_model(settings: EngineSettings, source: Source | None = None) -> ServedModel:
    """Everything that can be refused without the weights is refused before they download."""
    platform = select_platform(settings)
    settings = platform.with_defaults(settings)

    options = LoadOptions.of(settings)
    source = (source or Source(settings.model, settings.revision)).loaded_with(options)
    checkpoint = source.checkpoint
    model_spec = read_model_spec(checkpoint).for_context(settings.max_model_len)
    vocab_size = model_spec.vocab_size
    tokenizer = Tokenizer(checkpoint)
    has_made_up_tokenizer = isinstance(checkpoint, Dummy) and not checkpoint.has_own_tokenizer
    image_processor = None if has_made_up_tokenizer else processor_class_of(checkpoint.config)
    if image_processor:
        tokenizer.protect(image_processor.markers)
    vision_support = find_vision(settings, source, model_spec, tokenizer)
    template = ChatTemplate(
        checkpoint.path,
        tokenizer,
        settings.chat_template,
        settings.tool_call_parser,
        settings.reasoning_parser,
        image_processor.placeholder if image_processor else "",
        image_processor.inline_placeholder if image_processor else "",
        default_kwargs=json.loads(settings.default_chat_template_kwargs or "{}"),
    )
    defaults = read_defaults(checkpoint, template.end_tokens, vocab_size, settings)

    target_config = msgspec.structs.replace(
        _model_config(settings, platform, source, options), patterns=settings.patterns
    )
    target = _Model(source=source, model_spec=model_spec, config=target_config)
    target, draft = _open_draft(settings, platform, tokenizer, target)
    if not why_uncalibrated(settings, target.config, platform.name):
        target = target.calibrated(tokenizer)
        draft = draft and draft.calibrated(tokenizer)
    looks_for_mtp = wants_mtp(settings, platform, source, model_spec)
    models = [target, draft] if draft else [target]
    for model in models:
        platform = platform.for_model(model.model_spec, settings)

    # First from a lower bound on the weights, so that a model which cannot fit is never downloaded.
    parts = _split(settings, platform, target)
    if parts and settings.distributed_executor_backend == "ray" and not importlib.util.find_spec("ray"):
        raise SettingsError('--distributed-executor-backend ray needs Ray, so run `pip install ".[ray]"`.')
    min_bytes = sum(map(_min_weight_bytes, models)) if platform.has_weights else 0
    info = ModelInfo(
        config=target.config,
        model_spec=target.model_spec,
        parts=parts,
        weight_bytes=[min_bytes // settings.ranks] * max(1, len(parts)),
        draft_config=draft.config if draft else None,
        draft_spec=draft.model_spec if draft else None,
        vision_bytes=vision_support.num_bytes,
    )
    try:
        config, plan = resolve(settings, read_budget(settings), platform, _as_declared(platform, models, info))
    except DoesNotFitError as error:
        raise _with_remedies(error, settings, platform, models, info, is_measured=False) from None
    disk_folder = _claim_disk_folder(settings, target.model_spec, plan)

    if platform.has_weights:
        target_size, bytes_by_rank = _fetch_and_measure(platform, models, parts)
        vision_support = fetch_tower(settings, source, vision_support)
        info = replace(info, weight_bytes=bytes_by_rank, vision_bytes=vision_support.num_bytes)
        try:
            config, plan = resolve(settings, read_budget(settings), platform, info)
        except DoesNotFitError as error:
            raise _with_remedies(error, settings, platform, models, info, is_measured=True) from None
        if looks_for_mtp:
            resolved = _Resolved(config=config, plan=plan, target=target, target_size=target_size)
            resolved = _add_mtp_head(settings, platform, info, resolved)
            config, plan, target, target_size = resolved.config, resolved.plan, resolved.target, resolved.target_size
    else:
        target_size = WeightSize(num_bytes=0, notices=[])
        simulation = read_simulation(settings, tokenizer, vocab_size, defaults.end_tokens)
        config = msgspec.structs.replace(config, simulation=simulation)
        # The simulator needs the tokenizer, which a GGUF file holds beside its weights.
        if isinstance(checkpoint, Gguf):
            source.fetch_weights()

    config = msgspec.structs.replace(
        config,
        disk_folder=str(disk_folder.path) if disk_folder else None,
        lexicon=_lexicon(tokenizer, template, vocab_size, defaults.end_tokens),
    )
    return ServedModel(
        settings=settings,
        engine_config=config,
        plan=plan,
        threads=read_budget(settings).threads,
        model_spec=model_spec,
        commit=source.commit,
        checkpoint_quantization=checkpoint.quantization,
        weight_bytes=target_size.num_bytes - target_size.drafter_bytes,
        weight_notices=[
            *target_size.notices,
            *describe_skipped_calibration(settings, target.config, platform.name),
            *_describe_drafter(target, target_size),
            *describe_unusable_head(settings, platform, source, model_spec),
        ],
        tokenizer=tokenizer,
        template=template,
        encoder=PromptEncoder(tokenizer, template, vocab_size, plan.limits.max_model_len),
        defaults=defaults,
        seeds=random.SystemRandom() if settings.seed is None else random.Random(settings.seed),
        grammar_checker=GrammarChecker(),
        vision_support=vision_support,
        disk_folder=disk_folder,
    )


def read_budget(settings: EngineSettings) -> Budget:
    threads = Allowance(settings.threads, "set by --threads") if settings.threads else usable_threads()
    if settings.bound_cpus and not settings.threads:
        threads = Allowance(sum(map(len, settings.bound_cpus)), "set by --cpu-threads-bind")
    return Budget(threads=threads, memory=free_memory())


def _model_config(settings: EngineSettings, platform: Platform, source: Source, options: LoadOptions) -> ModelConfig:
    config = ModelConfig.of(source, _precision(settings, platform, source))
    # Random weights never enter the cache of packed weights, where they would replace the model's real ones.
    return msgspec.structs.replace(config, cached=settings.weight_cache and not options.is_dummy, options=options)


def _precision(settings: EngineSettings, platform: Platform, source: Source) -> Quantization:
    return settings.precision(as_stored=bool(source.checkpoint.quantization) or not platform.quantizes_by_default)


def _open_draft(
    settings: EngineSettings, platform: Platform, tokenizer: Tokenizer, target: _Model
) -> tuple[_Model, _Model | None]:
    """Returns the target, with the drafter if that reads its hidden states or KV, and any plain draft model."""
    name = settings.draft_model
    if not name:
        return target, None
    options = LoadOptions(is_dummy=settings.has_random_weights)
    try:
        source = Source(name, None).loaded_with(options)
    except CheckpointError as error:
        raise _not_a_drafter(error) from None
    drafter_spec = read_drafter_spec(source.checkpoint, target.model_spec)
    if settings.ranks > 1 and not drafter_spec:
        raise SettingsError(f"--speculate {name} cannot be used, as a draft model works on one rank only.")
    if settings.ranks > 1 and platform.name != "cpu":
        raise SettingsError(
            f"--speculate {name} cannot be used, as on the {platform.name} backend, a drafter works on one rank only."
        )
    if drafter_spec:
        return target.with_drafter(source, drafter_spec, _model_config(settings, platform, source, options)), None

    try:
        model_spec = read_model_spec(source.checkpoint)
        draft_tokenizer = Tokenizer(source.checkpoint)
    except CheckpointError as error:
        raise _not_a_drafter(error) from None
    for token in range(min(tokenizer.size, draft_tokenizer.size)):
        # A base model may lack the names of its chat model's control tokens.
        if token not in tokenizer.special_ids and tokenizer.pieces[token] != draft_tokenizer.pieces[token]:
            raise SettingsError(f"--speculate {name} needs the model's own tokenizer, but token {token} differs.")
    config = _model_config(settings, platform, source, options)
    return target, _Model(source=source, model_spec=model_spec, config=config)


def _not_a_drafter(error: CheckpointError) -> CheckpointError:
    return CheckpointError(f"--speculate takes auto, off, ngram, suffix, mtp or a draft model. {error}")


def _add_mtp_head(settings: EngineSettings, platform: Platform, info: ModelInfo, plain: _Resolved) -> _Resolved:
    """Unless it was asked for by name, a head that is damaged or does not fit is left out, with a notice."""
    source = plain.target.source
    try:
        head = find_mtp_head(settings, source, info.model_spec)
        if not head:
            return plain
        options = plain.target.config.options if head.source is source else LoadOptions()
        head_config = _model_config(settings, platform, head.source, options)
        target = plain.target.with_drafter(head.source, head.spec, head_config)
        target_size, bytes_by_rank = _fetch_and_measure(platform, [target], info.parts)
        info = replace(info, config=target.config, model_spec=target.model_spec, weight_bytes=bytes_by_rank)
        config, plan = resolve(settings, read_budget(settings), platform, info)
        check_context_left(settings, without_head=plain.plan.limits.max_model_len, with_head=plan.limits.max_model_len)
    except (CheckpointError, SettingsError) as error:
        if settings.speculate == "mtp":
            raise
        reason = f"it does not fit. {error.problem}" if isinstance(error, DoesNotFitError) else error
        notices = [*plain.target_size.notices, describe_left_out(reason)]
        return replace(plain, target_size=replace(plain.target_size, notices=notices))
    return _Resolved(config=config, plan=plan, target=target, target_size=target_size)


def _describe_drafter(target: _Model, size: WeightSize) -> list[str]:
    spec = target.model_spec.drafter
    if not (spec and target.drafter_source):
        return []
    place = target.drafter_source.checkpoint.path.name
    if target.drafter_source is target.source:
        place = "the model's own head"
    return [f"Drafter: {spec.name}, from {place}, {format_bytes(size.drafter_bytes)}"]


def _split(settings: EngineSettings, platform: Platform, target: _Model) -> list[Part]:
    """A simulation has no ranks, but refuses the same layouts."""
    is_grouped = bool(target.source.checkpoint.quantization) or "int4" in target.config.form
    split = split_model(target.model_spec, settings, is_grouped)
    if not split or not platform.has_weights:
        return []
    return split.parts


def _min_weight_bytes(model: _Model) -> int:
    """A lower bound on the loaded size, from the config and the sizes of the files."""
    model_spec = model.model_spec
    precisions = {model.config.precision, *(precision for _, precision in model.config.patterns)}
    from_config = min(
        weight_bytes(model_spec, "none" if precision == "exact" else precision, 2) for precision in precisions
    )
    if not model.source.checkpoint.quantization:
        return from_config
    if model.config.options.is_dummy:
        return 0
    # The files may also hold a vision tower, and a second copy of tied embeddings.
    from_files = int(0.8 * (model.source.weight_bytes() or 0))
    # A table of per-layer embeddings may stay in its file, where it takes up to 16 bits a weight.
    from_files = max(0, from_files - 2 * model_spec.num_per_layer_table_parameters)
    return min(from_config, from_files)


def _fetch_and_measure(platform: Platform, models: list[_Model], parts: list[Part]) -> tuple[WeightSize, list[int]]:
    """Returns the target model's size, and the bytes that each rank or the one process will hold."""
    sizes = []
    for model in models:
        model.source.fetch_weights()
        if model.drafter_source:
            model.drafter_source.fetch_weights()
        sizes.append(platform.measure(model.config, model.source.checkpoint, model.model_spec))
    if not parts:
        return sizes[0], [sum(size.num_bytes for size in sizes)]
    target = models[0]
    shards = [platform.measure(target.config, target.source.checkpoint, target.model_spec, part) for part in parts]
    return sizes[0], [shard.num_bytes for shard in shards]


def _claim_disk_folder(settings: EngineSettings, model_spec: ModelSpec, plan: MemoryPlan) -> DiskFolder | None:
    if not settings.kv_disk_path:
        return None
    block_bytes = block_bytes_of(model_spec, plan.limits.cache, settings)
    return DiskFolder(settings.kv_disk_path, settings.kv_disk_bytes, block_bytes)


def _declared_bytes(platform: Platform, models: list[_Model], parts: list[Part]) -> list[int]:
    """As `_fetch_and_measure` will find them, from a dry run on what the config or the GGUF header declares."""

    def measure(model: _Model, part: Part | None) -> int:
        declared = LoadOptions(is_dummy=True).apply(model.source.checkpoint)
        return platform.measure(model.config, declared, model.model_spec, part).num_bytes

    if parts:
        return [measure(models[0], part) for part in parts]
    return [sum(measure(model, None) for model in models)]


def _as_declared(platform: Platform, models: list[_Model], info: ModelInfo) -> ModelInfo:
    """A GGUF file's header gives its exact size in memory, which is worth knowing before a download."""
    checkpoint = models[0].source.checkpoint
    if platform.has_weights and len(models) == 1 and isinstance(checkpoint, Gguf) and not checkpoint.path.exists():
        # Some files cannot be rehearsed without their data. Any real fault comes up again once that is here.
        with contextlib.suppress(CheckpointError):
            return replace(info, weight_bytes=_declared_bytes(platform, models, info.parts))
    return info


def _weight_settings(settings: EngineSettings) -> tuple[object, ...]:
    """Those that a remedy may change, and that decide each rank's bytes of weights."""
    return (
        settings.quantization,
        settings.tensor_parallel_size,
        settings.pipeline_parallel_size,
        settings.pipeline_layers,
    )


def _with_remedies(
    error: DoesNotFitError,
    settings: EngineSettings,
    platform: Platform,
    models: list[_Model],
    info: ModelInfo,
    is_measured: bool,
) -> DoesNotFitError:
    """Unless the weights have been measured, `info` has only a lower bound, which is no figure to show."""
    budget = read_budget(settings)
    infos = {_weight_settings(settings): info} if is_measured else {}

    def info_for(other: EngineSettings) -> ModelInfo:
        requantized = [
            replace(
                model, config=msgspec.structs.replace(model.config, precision=_precision(other, platform, model.source))
            )
            for model in models
        ]
        parts = _split(other, platform, requantized[0])
        weights = _declared_bytes(platform, requantized, parts) if platform.has_weights else [0]
        return replace(info, config=requantized[0].config, parts=parts, weight_bytes=weights)

    def plan(other: EngineSettings, weights: int | None, memory: int | None) -> MemoryPlan:
        key = _weight_settings(other)
        if key not in infos:
            infos[key] = info_for(other)
        sized = infos[key]
        if weights is not None:
            shares = [weights * share // max(1, sum(sized.weight_bytes)) for share in sized.weight_bytes]
            sized = replace(sized, weight_bytes=shares)
        allowed = budget if memory is None else replace(budget, memory=Allowance(memory, "supposed"))
        return resolve(other, allowed, platform, sized)[1]

    try:
        plan(settings, None, None)
    except DoesNotFitError as exact:
        error = exact
    except CheckpointError:
        return error
    remedies = Remedies(settings, platform, info.model_spec, plan)
    advice = remedies.describe(is_quantized=bool(models[0].source.checkpoint.quantization))
    message = f"{error.problem.removesuffix('.')}, so {advice}."
    if info.vision_bytes:
        message += f" For text alone, --language-model-only saves {format_bytes(info.vision_bytes)}."
    return DoesNotFitError(message)


def _lexicon(
    tokenizer: Tokenizer, template: ChatTemplate, vocab_size: int, end_tokens: frozenset[int]
) -> Lexicon | None:
    """Each token's bytes, for the grammar engine. With no end token, no reply can be constrained."""
    if not end_tokens:
        return None
    pieces = [tokenizer.pieces.compute(token) for token in range(vocab_size)]
    # A grammar sees markers as text, as the parser does. No text has the byte that marks the special ones.
    pieces = [b"" if piece.startswith(SPECIAL) else piece for piece in pieces]
    for token in (tokenizer.special_ids - template.markers) | end_tokens:
        if token < vocab_size:
            pieces[token] = SPECIAL + b"<%d>" % token
    return Lexicon(pieces, sorted(end_tokens))
