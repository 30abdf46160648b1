"""The I/O around `resolve`: reads a model's small files, looks at the machine, and downloads the weights."""

import importlib.util
from dataclasses import dataclass, replace

import msgspec

from tokenmill.checkpoint import read_model_spec
from tokenmill.checkpoint.defaults import read_defaults
from tokenmill.checkpoint.source import Source
from tokenmill.errors import CheckpointError, SettingsError
from tokenmill.frontend.grammar_checker import GrammarChecker
from tokenmill.frontend.resolve import ModelInfo, resolve
from tokenmill.frontend.served_model import ServedModel
from tokenmill.frontend.simulation_script import read_simulation
from tokenmill.frontend.vision_support import fetch_tower, find_vision
from tokenmill.kv.disk_folder import DiskFolder
from tokenmill.models.spec import ModelSpec
from tokenmill.models.vision import processor_class_of
from tokenmill.settings import EngineSettings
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


def prepare_model(settings: EngineSettings, source: Source | None = None) -> ServedModel:
    """Everything that can be refused without the weights is refused before they download."""
    platform = select_platform(settings)
    settings = platform.with_defaults(settings)

    source = source or Source(settings.model, settings.revision)
    checkpoint = source.checkpoint
    model_spec = read_model_spec(checkpoint).for_context(settings.max_model_len)
    vocab_size = model_spec.vocab_size
    tokenizer = Tokenizer(checkpoint)
    image_processor = processor_class_of(checkpoint.config)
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
    )
    defaults = read_defaults(checkpoint, template.end_tokens, vocab_size)

    target_config = msgspec.structs.replace(_model_config(settings, platform, source), patterns=settings.patterns)
    target = _Model(source=source, model_spec=model_spec, config=target_config)
    draft = _open_draft(settings, platform, tokenizer)
    models = [target, draft] if draft else [target]
    for model in models:
        platform = platform.for_model(model.model_spec, settings)

    # First from a lower bound on the weights, so that a model which cannot fit is never downloaded.
    parts = _split(settings, platform, target)
    min_bytes = sum(map(_min_weight_bytes, models)) if platform.has_weights else 0
    info = ModelInfo(
        config=target.config,
        model_spec=model_spec,
        parts=parts,
        weight_bytes=[min_bytes // settings.ranks] * max(1, len(parts)),
        draft_config=draft.config if draft else None,
        draft_spec=draft.model_spec if draft else None,
        vision_bytes=vision_support.num_bytes,
    )
    config, plan = _resolve(settings, platform, info)
    disk_folder = _claim_disk_folder(settings, model_spec, plan)

    if platform.has_weights:
        target_size, bytes_by_rank = _fetch_and_measure(platform, models, parts)
        vision_support = fetch_tower(settings, source, vision_support)
        info = replace(info, weight_bytes=bytes_by_rank, vision_bytes=vision_support.num_bytes)
        config, plan = _resolve(settings, platform, info)
    else:
        target_size = WeightSize(num_bytes=0, notices=[])
        simulation = read_simulation(settings, tokenizer, vocab_size, defaults.end_tokens)
        config = msgspec.structs.replace(config, simulation=simulation)
        # The simulator needs the tokenizer, which a GGUF file holds beside its weights.
        if not checkpoint.path.is_dir():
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
        weight_bytes=target_size.num_bytes,
        weight_notices=target_size.notices,
        tokenizer=tokenizer,
        template=template,
        encoder=PromptEncoder(tokenizer, template, vocab_size, plan.limits.max_model_len),
        defaults=defaults,
        grammar_checker=GrammarChecker(),
        vision_support=vision_support,
        disk_folder=disk_folder,
    )


def read_budget(settings: EngineSettings) -> Budget:
    threads = Allowance(settings.threads, "set by --threads") if settings.threads else usable_threads()
    return Budget(threads=threads, memory=free_memory())


def _model_config(settings: EngineSettings, platform: Platform, source: Source) -> ModelConfig:
    as_stored = bool(source.checkpoint.quantization) or not platform.quantizes_by_default
    config = ModelConfig.of(source, settings.precision(as_stored))
    return msgspec.structs.replace(config, cached=settings.weight_cache)


def _open_draft(settings: EngineSettings, platform: Platform, tokenizer: Tokenizer) -> _Model | None:
    name = settings.draft_model
    if not name:
        return None
    try:
        source = Source(name, None)
        model_spec = read_model_spec(source.checkpoint)
        draft_tokenizer = Tokenizer(source.checkpoint)
    except CheckpointError as error:
        raise CheckpointError(f"--speculate takes auto, off, ngram or a draft model. {error}") from None
    for token in range(min(tokenizer.size, draft_tokenizer.size)):
        # A base model may lack the names of its chat model's control tokens.
        if token not in tokenizer.special_ids and tokenizer.pieces[token] != draft_tokenizer.pieces[token]:
            raise SettingsError(f"--speculate {name} needs the model's own tokenizer, but token {token} differs.")
    return _Model(source=source, model_spec=model_spec, config=_model_config(settings, platform, source))


def _split(settings: EngineSettings, platform: Platform, target: _Model) -> list[Part]:
    """A simulation has no ranks, but refuses the same layouts."""
    is_grouped = bool(target.source.checkpoint.quantization) or "int4" in target.config.form
    split = split_model(target.model_spec, settings, is_grouped)
    if not split or not platform.has_weights:
        return []
    if settings.distributed_executor_backend == "ray" and not importlib.util.find_spec("ray"):
        raise SettingsError('--distributed-executor-backend ray needs Ray, so run `pip install ".[ray]"`.')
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
    # The files may also hold a vision tower, and a second copy of tied embeddings.
    return min(from_config, int(0.8 * (model.source.weight_bytes() or 0)))


def _fetch_and_measure(platform: Platform, models: list[_Model], parts: list[Part]) -> tuple[WeightSize, list[int]]:
    """Returns the target model's size, and the bytes that each rank or the one process will hold."""
    sizes = []
    for model in models:
        model.source.fetch_weights()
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


def _resolve(settings: EngineSettings, platform: Platform, info: ModelInfo) -> tuple[EngineConfig, MemoryPlan]:
    budget = read_budget(settings)
    try:
        return resolve(settings, budget, platform, info)
    except SettingsError as error:
        if not info.vision_bytes:
            raise
        saving = format_bytes(info.vision_bytes)
        raise SettingsError(f"{error} For text alone, --language-model-only saves {saving}.") from None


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
