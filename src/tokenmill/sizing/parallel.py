"""How one model is divided among ranks, and which divisions cannot be made."""

import itertools
from dataclasses import dataclass, replace

from tokenmill.errors import SettingsError
from tokenmill.models.spec import (
    AttentionSpec,
    DeltaRuleSpec,
    FeedForwardSpec,
    LayerSpec,
    MixerSpec,
    MLPSpec,
    ModelSpec,
    MoESpec,
    ShortConvSpec,
)
from tokenmill.settings import EngineSettings

# Variables that name a Ray placement group which is already reserved for an engine's ranks.
RAY_GROUP = "TOKENMILL_RAY_GROUP"
RAY_NAMESPACE = "TOKENMILL_RAY_NAMESPACE"
# Columns that share a scale, which are never cut apart.
GROUP = 32


@dataclass(frozen=True)
class Split:
    stages: tuple[int, ...]
    """The layers of each."""
    tp_size: int = 1
    by_expert: bool = False

    @property
    def parts(self) -> list["Part"]:
        """In the order of ranks, so that those which talk in every layer are neighbours."""
        return [
            Part(split=self, stage=stage, tp_rank=tp_rank)
            for stage in range(len(self.stages))
            for tp_rank in range(self.tp_size)
        ]

    def __str__(self) -> str:
        words = []
        if self.tp_size > 1:
            words.append(f"tensors in {self.tp_size} parts")
        if self.by_expert:
            words.append("whole experts on each")
        if len(self.stages) > 1:
            words.append(f"{len(self.stages)} stages of {' + '.join(map(str, self.stages))} layers")
        return ", ".join(words)


@dataclass(frozen=True)
class Part:
    """What one rank holds."""

    split: Split
    stage: int
    tp_rank: int

    @property
    def rank(self) -> int:
        return self.stage * self.split.tp_size + self.tp_rank

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == len(self.split.stages) - 1

    @property
    def samples(self) -> bool:
        return self.is_last and self.tp_rank == 0

    @property
    def layers(self) -> range:
        first = sum(self.split.stages[: self.stage])
        return range(first, first + self.split.stages[self.stage])

    def share(self, count: int, unit: int = 1) -> range:
        """Of `count` things, in whole units. Earlier ranks get the larger shares."""
        num_units = -(-count // unit)
        units_per_rank, num_larger = divmod(num_units, self.split.tp_size)

        def start_of(tp_rank: int) -> int:
            return min(count, unit * (tp_rank * units_per_rank + min(tp_rank, num_larger)))

        return range(start_of(self.tp_rank), start_of(self.tp_rank + 1))

    def kv_heads(self, count: int) -> range:
        """Where there are too few, several ranks hold the same one."""
        first = self.tp_rank * count // self.split.tp_size
        return range(first, first + max(1, count // self.split.tp_size))

    def spec(self, model: ModelSpec) -> ModelSpec:
        """This rank's layers, numbered from 0, with its share of each. It is for sizing."""
        layers = [model.layers[index] for index in self.layers]
        shards = [
            LayerSpec(mixer=self._mixer(each.mixer), feed_forward=self._mlp(each.feed_forward)) for each in layers
        ]
        return replace(model, layers=tuple(shards), drafter=model.drafter if self.is_last else None)

    def _mixer(self, mixer: MixerSpec | None) -> MixerSpec | None:
        match mixer:
            case AttentionSpec():
                num_kv_heads = len(self.kv_heads(mixer.num_kv_heads))
                return replace(mixer, num_heads=mixer.num_heads // self.split.tp_size, num_kv_heads=num_kv_heads)
            case DeltaRuleSpec():
                num_key_heads = len(self.share(mixer.num_key_heads))
                return replace(mixer, num_key_heads=num_key_heads, num_heads=num_key_heads * mixer.values_per_key)
            case ShortConvSpec():
                return replace(mixer, num_channels=len(self.share(mixer.num_channels, GROUP)))
        return mixer

    def _mlp(self, block: FeedForwardSpec | None) -> FeedForwardSpec | None:
        """Routed experts count as whole, since under expert parallelism a rank may be sent every token."""
        if isinstance(block, MLPSpec):
            return self._channels_of(block)
        if isinstance(block, MoESpec) and block.shared_expert:
            return replace(block, shared_expert=self._channels_of(block.shared_expert))
        return block

    def _channels_of(self, mlp: MLPSpec) -> MLPSpec:
        return replace(mlp, intermediate_size=len(self.share(mlp.intermediate_size, GROUP)))


def divides_heads(num_heads: int, num_kv_heads: int, tp_size: int) -> bool:
    """Each rank gets as many KV heads as the others, or a copy of one."""
    return num_heads % tp_size == 0 and (num_kv_heads % tp_size == 0 or tp_size % num_kv_heads == 0)


def split_model(model: ModelSpec, settings: EngineSettings, is_grouped: bool) -> Split | None:
    """None for one rank. If `is_grouped`, weights share scales along their columns."""
    tp_size = settings.tensor_parallel_size
    pp_size = settings.pipeline_parallel_size
    by_expert = settings.enable_expert_parallel
    num_layers = model.num_layers
    max_pp_size = _latest_last_stage(model) + 1
    if by_expert and not model.moes:
        raise SettingsError("--enable-expert-parallel needs a model with experts.")

    reason = tensor_fault(model, tp_size, by_expert, is_grouped)
    if reason:
        raise SettingsError(
            f"--tensor-parallel-size {tp_size} {reason}. {_working_tp_sizes(model, by_expert, is_grouped)} "
            f"Any --pipeline-parallel-size up to {max_pp_size} works."
        )
    if pp_size > max_pp_size and max_pp_size < num_layers:
        raise SettingsError(
            f"--pipeline-parallel-size is {pp_size}, but layers {max_pp_size - 1} to {num_layers - 1} share KV, so "
            f"they must be in one stage. Any size up to {max_pp_size} works."
        )
    if pp_size > num_layers:
        raise SettingsError(
            f"--pipeline-parallel-size is {pp_size}, but there are {num_layers} layers. Any size up to that works."
        )
    given = settings.stage_layers
    if given and sum(given) != num_layers:
        raise SettingsError(f"--pipeline-layers adds up to {sum(given)}, but there are {num_layers} layers.")
    if tp_size * pp_size == 1:
        return None
    split = Split(stages=given or _balanced_stages(model, pp_size), tp_size=tp_size, by_expert=by_expert)
    _check_shared_kv(model, split)
    return split


def _check_shared_kv(model: ModelSpec, split: Split) -> None:
    for part in split.parts:
        for index in part.layers:
            mixer = model.layers[index].mixer
            if isinstance(mixer, AttentionSpec) and mixer.kv_source_layer not in (None, *part.layers):
                raise SettingsError(
                    f"Layer {index} reads the KV of layer {mixer.kv_source_layer}, so --pipeline-layers must keep them "
                    f"in one stage. Give the last stage at least {model.num_layers - _latest_last_stage(model)} layers."
                )


def _latest_last_stage(model: ModelSpec) -> int:
    """The last layer at which a stage may start. Layers that read another's KV come last, and stay with that layer."""
    sources = [attention.kv_source_layer for attention in model.attentions if attention.kv_source_layer is not None]
    return min(sources, default=model.num_layers - 1)


def tensor_fault(model: ModelSpec, tp_size: int, by_expert: bool, is_grouped: bool) -> str | None:
    """Why the model cannot be divided among so many tensor-parallel ranks, if it cannot."""
    if tp_size == 1:
        return None
    shared_experts = [moe.shared_expert for moe in model.moes if moe.shared_expert]
    for block in (*model.mixers, *model.moes, *model.mlps, *shared_experts):
        reason = _block_fault(block, tp_size, by_expert, is_grouped)
        if reason:
            return reason
    return None


def _block_fault(block: MixerSpec | FeedForwardSpec, tp_size: int, by_expert: bool, is_grouped: bool) -> str | None:
    match block:
        case AttentionSpec():
            if not divides_heads(block.num_heads, block.num_kv_heads, tp_size):
                return f"does not divide the model's {block.num_heads} heads and {block.num_kv_heads} KV heads"
            if is_grouped and block.q_size // tp_size % GROUP:
                return f"would cut the weights' groups of {GROUP} at every {block.q_size // tp_size} columns"
            return None
        case DeltaRuleSpec():
            if block.num_key_heads % tp_size:
                return f"does not divide the {block.num_key_heads} key heads of the model's linear attention"
            # In a GGUF file, a rank's value heads lie in runs of one for each of its key heads.
            num_columns = block.num_key_heads // tp_size * block.value_head_size
            if is_grouped and num_columns % GROUP:
                return f"would cut the weights' groups of {GROUP} at every {num_columns} columns"
            return None
        case ShortConvSpec():
            return _width_fault("a convolution", block.num_channels, tp_size)
        case MLPSpec():
            return _width_fault("an MLP", block.intermediate_size, tp_size)
        case MoESpec():
            if not by_expert:
                return _width_fault("an MLP", block.expert.intermediate_size, tp_size)
            if block.num_experts % tp_size:
                return f"does not divide the model's {block.num_experts} experts"
            return None
    return f"cannot divide a {type(block).__name__.removesuffix('Spec')} layer"


def _width_fault(noun: str, width: int, tp_size: int) -> str | None:
    if -(-width // GROUP) < tp_size:
        return f"leaves less than one group of {GROUP} for each rank, of {noun} {width} wide"
    return None


def _working_tp_sizes(model: ModelSpec, by_expert: bool, is_grouped: bool) -> str:
    most = max((attention.num_heads for attention in model.attentions), default=1)
    sizes = [str(size) for size in range(2, most + 1) if not tensor_fault(model, size, by_expert, is_grouped)]
    if not sizes:
        return "No size above 1 works."
    return f"Sizes that work: {', '.join(sizes)}."


def _balanced_stages(model: ModelSpec, pp_size: int) -> tuple[int, ...]:
    """By their weights. The last stage also has the head, which is worth several small layers."""
    num_layers = model.num_layers
    layer_parameters = sum(block.num_parameters for block in (*model.mixers, *model.feed_forwards)) / num_layers
    head_in_layers = model.vocab_size * model.hidden_size / layer_parameters
    latest_start = _latest_last_stage(model)
    starts = []
    for stage in range(pp_size):
        even_start = round((num_layers + head_in_layers) * stage / pp_size)
        if stage and latest_start < num_layers - 1:
            # If shared KV makes the last stage long, the others divide the layers before it evenly.
            even_start = min(even_start, latest_start * stage // (pp_size - 1))
        # Each later stage needs a layer.
        starts.append(min(even_start, num_layers - (pp_size - stage)))
    return tuple(end - start for start, end in itertools.pairwise([*starts, num_layers]))
