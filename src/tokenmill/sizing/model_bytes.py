"""The bytes that our engine needs for a model's weights and for one step's activations."""

from dataclasses import replace

from tokenmill.models.spec import (
    AttentionSpec,
    DeltaRuleSpec,
    FeedForwardSpec,
    MixerSpec,
    MLPSpec,
    ModelSpec,
    MoEBesideMLPSpec,
    MoESpec,
    ShortConvSpec,
)
from tokenmill.settings import KvDtype, Quantization
from tokenmill.sizing.parallel import GROUP

# A group is 32 weights and, but for fp8, a 16-bit scale.
_GROUP_BYTES = {"int4": 18, "int8": 34, "fp8": 32}
# Under int4, each input of a matrix has a float32 scale as well.
_INPUT_SCALE_BYTES = 4
# A tokenizer's tables and each thread's sampling scratch both grow with the vocabulary.
_TOKENIZER_BYTES_PER_TOKEN = 800
_SAMPLER_BYTES_PER_TOKEN = 24
_ATTENTION_BYTES_PER_THREAD = 2 << 20
# On a GPU: the logits, and the sampler's copies of them.
_GPU_BYTES_PER_LOGIT = 20


def weight_bytes(model: ModelSpec, quantization: Quantization, stored_bytes: int = 2) -> int:
    """The packed size of unquantized weights. `stored_bytes` is the width of one weight in the checkpoint.

    The table of per-layer embeddings is not packed: it stays in the checkpoint, from which each step reads its rows.
    """
    group_bytes = _GROUP_BYTES | {"none": GROUP * stored_bytes}
    total = 0
    for block in (*model.mixers, *model.feed_forwards):
        for num_copies, num_outputs, num_inputs in _matrices(block):
            total += num_copies * _num_groups(num_outputs, num_inputs) * group_bytes[quantization]
            if quantization == "int4":
                total += _INPUT_SCALE_BYTES * _padded(num_inputs)
    # A router is never quantized.
    for moe in model.moes:
        total += _num_groups(moe.num_experts, model.hidden_size) * group_bytes["none"]
    sensitive_quantization = "none" if quantization == "none" else "int8"
    for num_outputs, num_inputs in _sensitive_matrices(model):
        total += _num_groups(num_outputs, num_inputs) * group_bytes[sensitive_quantization]
    return total


def step_weight_bytes(model: ModelSpec, num_tokens: float, quantization: Quantization, stored_bytes: int = 2) -> int:
    """Those that one step reads: not the embedding, nor the experts that none of its tokens is likely to choose."""
    layers = []
    for layer in model.layers:
        moe = layer.feed_forward
        if isinstance(moe, MoESpec):
            layer = replace(layer, feed_forward=replace(moe, num_experts=round(moe.num_touched(num_tokens))))
        layers.append(layer)
    return weight_bytes(replace(model, layers=tuple(layers), tie_word_embeddings=True), quantization, stored_bytes)


def kv_bytes_per_token(model: ModelSpec, dtype: KvDtype = "float16") -> int:
    """In all attention layers, with a window or not."""
    cache_specs = [attention.cache_spec for attention in model.attentions]
    return sum(spec.bytes_per_token(dtype) for spec in cache_specs if spec)


def working_bytes(model: ModelSpec, step_tokens: int, logit_rows: int, threads: int) -> int:
    """On a CPU. Layers reuse each other's buffers, so only the widest of each kind counts."""
    floats_per_token = 4 * model.hidden_size + _mixer_values(model) + _per_layer_values(model)
    floats_per_token += max((mlp.intermediate_size for mlp in model.mlps), default=0)
    floats_per_token += max(map(_cpu_moe_values, model.moes), default=0)
    # With two threads or more for each head, a delta rule keeps its outputs until whole heads can be normed.
    rules = [mixer for mixer in model.mixers if isinstance(mixer, DeltaRuleSpec)]
    floats_per_token += max((rule.inner_size for rule in rules if threads >= 2 * rule.num_heads), default=0)
    vocab_entry_bytes = _TOKENIZER_BYTES_PER_TOKEN + threads * _SAMPLER_BYTES_PER_TOKEN + 4 * logit_rows
    activation_bytes = 4 * floats_per_token * step_tokens
    total = threads * _ATTENTION_BYTES_PER_THREAD + activation_bytes + vocab_entry_bytes * model.vocab_size
    if model.drafter:
        # A drafter's passes have buffers of their own. The second has less to hold, and pays for the hidden states.
        total += 2 * working_bytes(model.drafter.model, step_tokens, logit_rows, threads)
        total += 4 * len(model.drafter.target_layers) * model.hidden_size * step_tokens
    return total


def calibration_bytes(model: ModelSpec, num_tokens: int) -> int:
    """A bound on what calibrating int4 holds: one block at int8, and its activations for the whole text."""
    block_groups = [
        sum(num_copies * _num_groups(outputs, inputs) for num_copies, outputs, inputs in _matrices(block))
        for block in (*model.mixers, *model.feed_forwards)
    ]
    block_values = [_mixer_values(model), *map(_cpu_moe_values, model.moes)]
    block_values += [mlp.intermediate_size for mlp in model.mlps]
    # A key and a value take 16 bits each.
    kv_values = max((attention.kv_size for attention in model.attentions), default=0)
    floats_per_token = 4 * model.hidden_size + _per_layer_values(model) + kv_values + max(block_values)
    return max(block_groups) * _GROUP_BYTES["int8"] + 4 * floats_per_token * num_tokens


def gpu_step_bytes(model: ModelSpec, step_tokens: int, logit_rows: int) -> int:
    """Twice the live 16-bit tensors, for the allocator's fragments and the graphs' own pool."""
    feed_forward_values = max(map(_gpu_feed_forward_values, model.feed_forwards), default=0)
    token_bytes = 2 * (5 * model.hidden_size + _mixer_values(model) + _per_layer_values(model) + feed_forward_values)
    total = 2 * (token_bytes * step_tokens + _GPU_BYTES_PER_LOGIT * logit_rows * model.vocab_size)
    if model.drafter:
        total += gpu_step_bytes(model.drafter.model, step_tokens, logit_rows)
    return total


def _matrices(block: MixerSpec | FeedForwardSpec) -> list[tuple[int, int, int]]:
    """For each input that a block multiplies: how many matrices, and their outputs and inputs."""
    match block:
        case AttentionSpec():
            return [(1, _projected_size(block), block.hidden_size), (1, block.hidden_size, block.q_size)]
        case DeltaRuleSpec():
            qkvz = (1, block.conv_channels + block.inner_size, block.hidden_size)
            return [qkvz, (1, block.hidden_size, block.inner_size)]
        case ShortConvSpec():
            return [(1, 3 * block.num_channels, block.hidden_size), (1, block.hidden_size, block.num_channels)]
        case MLPSpec():
            return [(2, block.intermediate_size, block.hidden_size), (1, block.hidden_size, block.intermediate_size)]
        case MoESpec():
            each = _matrices(block.expert)
            routed = [(block.num_experts * copies, outputs, inputs) for copies, outputs, inputs in each]
            if block.shared_expert:
                return routed + _matrices(block.shared_expert)
            return routed
    raise NotImplementedError(f"the engine has no layer for {type(block).__name__}")


def _sensitive_matrices(model: ModelSpec) -> list[tuple[int, int]]:
    """The outputs and inputs of those that go no lower than int8."""
    hidden_size = model.hidden_size
    matrices = [(model.vocab_size, hidden_size)] * (1 if model.tie_word_embeddings else 2)
    for block in (*model.mixers, *model.moes):
        if isinstance(block, DeltaRuleSpec):
            # b and a.
            matrices.append((2 * block.num_heads, hidden_size))
        elif isinstance(block, MoESpec) and block.shared_expert and not isinstance(block, MoEBesideMLPSpec):
            # The shared expert's score.
            matrices.append((1, hidden_size))
    size = model.per_layer_embedding_size
    if size:
        matrices.append((model.num_layers * size, hidden_size))
        matrices += [(size, hidden_size), (hidden_size, size)] * model.num_layers
    return matrices


def _projected_size(attention: AttentionSpec) -> int:
    """The outputs of its first matrix: queries, keys, and any values and gates."""
    num_q_sized = 2 if attention.output_gate else 1
    num_kv_sized = 1 if attention.k_equals_v else 2
    return num_q_sized * attention.q_size + num_kv_sized * attention.kv_size


def _padded(size: int) -> int:
    return -(-size // GROUP) * GROUP


def _num_groups(num_outputs: int, num_inputs: int) -> int:
    return _padded(num_outputs) * _padded(num_inputs) // GROUP


def _mixer_values(model: ModelSpec) -> int:
    """Those that one token has in attention, in the widest delta rule and in the widest convolution."""
    widest_attention = max((3 * each.q_size + 2 * each.kv_size for each in model.attentions), default=0)
    # Layers of different widths cannot use each other's buffers. Those that read another's KV have only logit rows.
    by_width = {_attention_values(each) for each in model.attentions if each.kv_source_layer is None}
    attention = max(widest_attention, sum(by_width))
    delta_rules = [each for each in model.mixers if isinstance(each, DeltaRuleSpec)]
    delta_rule = max((each.conv_channels + 2 * each.inner_size for each in delta_rules), default=0)
    channels = max((each.num_channels for each in model.mixers if isinstance(each, ShortConvSpec)), default=0)
    # The projection's three parts, fused and split, the two products and the convolution's result.
    return attention + delta_rule + 9 * channels


def _attention_values(attention: AttentionSpec) -> int:
    """The projection's result and attention's. With a gate, the first is split into a copy."""
    num_copies = 2 if attention.output_gate else 1
    return num_copies * _projected_size(attention) + attention.q_size


def _per_layer_values(model: ModelSpec) -> int:
    """The table's rows as they were read, three steps on the way to every layer's input, and those inputs."""
    return 5 * model.num_layers * model.per_layer_embedding_size


def _cpu_moe_values(moe: MoESpec) -> int:
    expert = moe.expert
    routed = moe.num_experts + moe.num_experts_per_token * (2 * expert.hidden_size + expert.intermediate_size)
    if moe.shared_expert:
        return routed + moe.shared_expert.intermediate_size
    return routed


def _gpu_feed_forward_values(block: FeedForwardSpec) -> int:
    if isinstance(block, MLPSpec):
        return 3 * block.intermediate_size
    routed = block.num_experts_per_token * (3 * block.expert.intermediate_size + block.expert.hidden_size)
    if block.shared_expert:
        return routed + _gpu_feed_forward_values(block.shared_expert)
    return routed
