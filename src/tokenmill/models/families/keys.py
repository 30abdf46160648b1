"""Refuses a config key that no family knows, since it may ask for arithmetic that the engine would leave out."""

import re
from collections.abc import Collection

from tokenmill.json_config import Config
from tokenmill.settings.values import did_you_mean

_SHARED_KEYS = """
    architectures model_type vocab_size hidden_size intermediate_size num_hidden_layers
    layer_types per_layer_config hidden_act rms_norm_eps tie_word_embeddings mlp_bias
    num_attention_heads num_key_value_heads head_dim attention_bias is_causal use_bidirectional_attention
    sliding_window use_sliding_window max_window_layers
    max_position_embeddings original_max_position_embeddings partial_rotary_factor
    rope_parameters rope_scaling rope_theta
    num_experts num_local_experts num_experts_per_tok moe_intermediate_size norm_topk_prob
    decoder_sparse_step mlp_only_layers
    quantization_config quantization compression_config
"""
_TOWER_KEYS = """
    text_config vision_config audio_config language_model_only
    scale_factor mm_tokens_per_image vision_soft_tokens_per_image
"""
# Older transformers wrote all of these into every config, and fine-tuning tools add their own.
_GENERATION_KEYS = """
    bad_words_ids begin_suppress_tokens diversity_penalty do_sample early_stopping encoder_no_repeat_ngram_size
    exponential_decay_length_penalty length_penalty max_length max_new_tokens min_length no_repeat_ngram_size
    num_beam_groups num_beams num_return_sequences remove_invalid_values repetition_penalty suppress_tokens
    temperature top_k top_p typical_p cache_implementation use_cache
"""
_BOOKKEEPING_KEYS = """
    add_cross_attention auto_map chunk_size_feed_forward cross_attention_hidden_size finetuning_task id2label
    is_decoder is_encoder_decoder label2id num_labels prefix pretraining_tp problem_type pruned_heads
    task_specific_params tie_encoder_decoder tokenizer_class torchscript transformers.js_config use_bfloat16
    base_model model_name model_max_length max_sequence_length max_seq_len seq_length name_or_path
"""
_KNOWN_KEYS = frozenset(f"{_SHARED_KEYS}{_TOWER_KEYS}{_GENERATION_KEYS}{_BOOKKEEPING_KEYS}".split())
# Private keys, ids of special tokens, what only training reads, what the caller gets back, and notes on origin.
_WITHOUT_EFFECT = re.compile(
    r"_.*|.*_token(_ids?|_index)?|(torch_)?dtype|(attn|experts)_implementation|(use_)?flash_att.*"
    r"|.*(dropout|pdrop|_loss|noise|checkpointing).*|init(ializer)?_.*|.*_init(_scale)?"
    r"|output_(attentions|hidden_states|past|router_logits|scores)|return_dict.*"
    r"|unsloth.*|.*(version|notice|license|comment|description)"
)
_ROPE_KEYS = """
    rope_type type rope_theta partial_rotary_factor factor factors original_max_position_embeddings attention_factor
    beta_fast beta_slow mscale mscale_all_dim truncate finetuned low_freq_factor high_freq_factor
    short_factor long_factor mrope_section mrope_interleaved
"""


def check_known_keys(config: Config, family_keys: Collection[str]) -> None:
    """Another family's key is known too: transformers ignores it, and so does the engine."""
    _check(config, _KNOWN_KEYS.union(family_keys))
    for key in ("rope_parameters", "rope_scaling"):
        rope = config.section(key)
        by_layer_type = [rope.section(name) for name, value in rope.values.items() if isinstance(value, dict)]
        for section in by_layer_type or [rope]:
            _check(section, _ROPE_KEYS.split())


def _check(config: Config, known: Collection[str]) -> None:
    for key in config.values:
        if key in config and key not in known and not _WITHOUT_EFFECT.fullmatch(key):
            advice = "If it changes nothing, remove it, or set it to null with --hf-overrides"
            raise config.fault(f"{key:.80}", f"is not a key that the engine knows.{did_you_mean(key, known)} {advice}")
