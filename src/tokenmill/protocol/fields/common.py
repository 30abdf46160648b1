"""The rows that all the generation APIs share."""

from tokenmill.params import EFFORTS
from tokenmill.protocol.fields.rules import Rule, Shape, each, honoured, left_out, met, refused, spelling_of

STATELESS = "this route keeps no history, so send the whole conversation"
ALWAYS_CACHED = met("every prefix is cached")
PROVIDER_ONLY = left_out("it is for a hosted provider's storage, billing or placement")
EFFORT = honoured("a template that has no efforts gets a thinking budget", values=EFFORTS)

_NO_OUTPUT = "the reply cannot have this"


def _off(*neutral: object) -> Rule:
    return left_out("the server lacks this sampler", neutral=neutral)


# Ollama has these inside `options`.
SAMPLER = {
    **each("temperature top_p top_k min_p presence_penalty frequency_penalty repetition_penalty", honoured()),
    **each("seed stop logit_bias min_tokens stop_token_ids ignore_eos", honoured()),
    "max_tokens": honoured("a ceiling: the reply also stops at the context's end", neutral=(-1,)),
    **each("n_predict num_predict max_new_tokens", spelling_of("max_tokens", neutral=(-1, -2))),
    "min_new_tokens": spelling_of("min_tokens"),
    "repeat_penalty": spelling_of("repetition_penalty"),
    "random_seed": spelling_of("seed"),
    "stop_sequences": spelling_of("stop", neutral=([],)),
    **each("typical_p tfs_z", _off(1)),
    **each("mirostat top_a dry_multiplier xtc_probability dynatemp_range", _off(0)),
    **each("top_n_sigma adaptive_target", _off(-1, 0)),
    "use_beam_search": refused("there is no beam search", neutral=(False,)),
    "length_penalty": refused("there is no beam search", neutral=(1,)),
    **each("no_repeat_ngram_size n_indent", refused("the reply could break this rule", neutral=(0,))),
    **each(
        """mirostat_eta mirostat_tau dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers
        xtc_threshold dynatemp_exponent adaptive_decay early_stopping""",
        left_out("it tunes a sampler that the server lacks"),
    ),
    **each("samplers min_keep", left_out("samplers run in one order, and keep at least one token")),
    **each("repeat_last_n penalize_newline", left_out("the repetition penalty covers every token of the context")),
    **each("n_keep num_keep n_discard", left_out("the context is never shifted")),
    **each(
        "num_ctx num_batch num_gpu main_gpu num_thread use_mmap use_mlock low_vram numa",
        left_out("the server's own settings decide it"),
    ),
}

SAMPLING = {
    "model": honoured(is_whole=True),
    **each("stream include_timeline include_stop_str_in_output skip_special_tokens", honoured()),
    **SAMPLER,
    "no_stop_trim": spelling_of("include_stop_str_in_output"),
    "truncate_prompt_tokens": honoured("the prompt is cut to this many tokens, and the cut is reported"),
    "truncation_side": honoured(values=("left", "right")),
    "thinking_token_budget": honoured(neutral=(-1,)),
    **each(
        "thinking_budget thinking_budget_tokens reasoning_budget_tokens",
        spelling_of("thinking_token_budget", neutral=(-1,)),
    ),
    "structured_outputs": honoured(is_whole=True),
    **each(
        "guided_json guided_regex guided_choice guided_grammar json_schema regex grammar ebnf",
        honoured("read as `structured_outputs`", neutral=("",), is_whole=True),
    ),
    **each("priority timeout cache_salt user", honoured()),
    "safety_identifier": honoured("read as `user`, over which it takes precedence"),
    "service_tier": honoured(
        values={
            **each("auto default priority scale", honoured("the interactive class")),
            **each("flex batch", honoured("the batch class")),
            **each("fast ultrafast", spelling_of("priority")),
            "standard_only": spelling_of("default"),
        },
        otherwise=left_out("the request is interactive"),
    ),
    # What would change the reply.
    "bad_words": refused("ban single tokens with logit_bias", neutral=([],)),
    "allowed_token_ids": refused("constrain the reply with structured_outputs"),
    **each("structural_tag grammar_triggers", refused("use strict tools, or structured_outputs", neutral=([],))),
    "grammar_lazy": refused("a grammar holds from the answer's start", neutral=(False,)),
    "stop_regex": refused("only stop strings and stop tokens end a reply"),
    **each(
        "logits_processors custom_logit_processor custom_params vllm_xargs",
        refused("the server runs no plug-ins", neutral=([], {})),
    ),
    **each("watermark watermarking", refused("replies cannot be watermarked", neutral=(False,))),
    **each("lora lora_path", refused("the server loads no adapters", neutral=([],))),
    "moderation": refused("the server moderates nothing"),
    "chat_template": refused("set it with --chat-template"),
    "documents": refused("put their text in a message", neutral=([],)),
    **each("prompt_embeds input_ids input_extra", refused("the model would not see it", neutral=([],))),
    "extra_key": refused("partition the cache with cache_salt"),
    "session_params": refused(STATELESS),
    **each("kv_transfer_params ec_transfer_params", refused("KV is handed over only by Tokenmill's gateway")),
    **each(
        """logprob_token_ids n_probs post_sampling_probs return_token_offsets return_prompt_text return_hidden_states
        return_routed_experts return_sampling_mask return_mm_kwargs""",
        refused(_NO_OUTPUT, neutral=(False, [])),
    ),
    # What would not.
    "cache_prompt": left_out("the prefix cache changes no reply", neutral=(True,)),
    **each("cache_control prompt_cache_breakpoint", ALWAYS_CACHED),
    **each(
        "prompt_cache_key prompt_cache_retention session_id id_slot n_cache_reuse",
        left_out("the prefix cache goes by content"),
    ),
    **each("request_id rid", left_out("send the header `X-Request-Id`")),
    "keep_alive": left_out("the model stays loaded"),
    **each("stream_interval sse_ping_interval backend_sampling", left_out("the server's own settings decide it")),
    **each("t_max_predict_ms t_max_prompt_ms", left_out("set a deadline with `timeout`", neutral=(-1, 0))),
    "repetition_detection": left_out("a reply that loops runs to its limit"),
    "spaces_between_special_tokens": left_out("text is returned as the model wrote it"),
    **each("guided_decoding_backend guided_whitespace_pattern", left_out("there is one grammar engine")),
    **each(
        "mm_processor_kwargs media_io_kwargs mm_payload",
        left_out("the server's own settings decide how images are read", neutral=({},)),
    ),
    **each(
        """timings_per_token return_progress response_fields verbose return_meta_info return_weight_versions
        return_cached_tokens_details return_spec_tokens_details routed_experts_prompt_start""",
        left_out("`include_timeline` gives the server's own diagnostics", neutral=(False,)),
    ),
    **each("provider models route preset trace debug", left_out("routing and fallbacks are the gateway's settings")),
    "transforms": left_out("a prompt that does not fit is refused, and never compressed", neutral=([],)),
    "plugins": refused("the server runs no plug-ins", neutral=([],)),
}

# Only the chat and completion APIs have a place in their replies for these.
_CHAT_ONLY = "only chat and completions can return this"
ONE_PLAIN_CHOICE = {
    "n": refused(_CHAT_ONLY, neutral=(1,)),
    **each("logprobs top_logprobs echo return_token_ids", refused(_CHAT_ONLY, neutral=(False,))),
    "prompt_logprobs": refused(_CHAT_ONLY),
}

_SCHEMA = {
    "schema": honoured(is_whole=True),
    "strict": honoured("a schema is always enforced"),
    "name": honoured("a label"),
    "description": left_out("put it in the schema, or in the prompt"),
}
FORMAT = Shape(
    "A response format",
    {
        "type": honoured(
            values={
                **each("text json_object json_schema", honoured()),
                **each("structural_tag grammar python", refused("use strict tools, or structured_outputs")),
            }
        ),
        **_SCHEMA,
        "json_schema": honoured(inner=Shape("`json_schema`", _SCHEMA)),
    },
)

THINKING = Shape(
    "`thinking`",
    {
        "type": honoured(
            values={**each("enabled adaptive disabled", honoured()), "between_tools": spelling_of("disabled")}
        ),
        "budget_tokens": honoured("read as `thinking_token_budget`"),
        "display": honoured(
            values={
                "summarized": honoured("the whole thought is returned"),
                "omitted": honoured(),
                **each("updates titles", left_out("the whole thought is returned")),
            }
        ),
        "block_binding": left_out("a replayed thought is never checked"),
    },
)
_OPENROUTER_REASONING = Shape(
    "`reasoning`, in chat and Messages",
    {
        "effort": EFFORT,
        "max_tokens": honoured("read as `thinking_token_budget`"),
        **each("enabled exclude", honoured()),
        "summary": left_out("the whole thought is returned"),
    },
)
# Every dialect's way to turn reasoning up, down or off.
REASONING = {
    "chat_template_kwargs": honoured(is_whole=True),
    "reasoning_effort": EFFORT,
    "include_reasoning": honoured(),
    "thinking": honoured(inner=THINKING),
    "reasoning": honoured(inner=_OPENROUTER_REASONING),
    "enable_thinking": honoured(),
    "think": honoured("true, false or an effort"),
    **each(
        "reasoning_format separate_reasoning stream_reasoning",
        left_out("a thought comes apart from the answer", neutral=("auto", "deepseek", "parsed", True)),
    ),
    **each("reasoning_budget_message reasoning_control", left_out("a thought is closed as its template closes one")),
}


def context_elsewhere(*own_fields: str) -> dict[str, Rule]:
    """Rows for the context that other APIs take. `own_fields` are where this one takes its prompt."""
    unseen = refused(f"the model would not see it. Put it in {own_fields[0]}", neutral=("", []))
    others = [name for name in ("messages", "input", "prompt", "system", "instructions") if name not in own_fields]
    return dict.fromkeys(others, unseen) | each("previous_response_id conversation thread", refused(STATELESS))
