"""The fields of embeddings, classify, rerank and score, with those of vLLM, Cohere, Jina and Voyage."""

from tokenmill.protocol.fields.rules import Shape, each, honoured, left_out, met, refused, spelling_of

_FLOATS_ONLY = "vectors are little-endian 32-bit floats"

INPUTS = {
    "model": honoured(is_whole=True),
    **each("user prompt_name use_activation", honoured()),
    **each("normalize activation", spelling_of("use_activation")),
    "truncate_prompt_tokens": honoured("each input is cut to this many tokens, or with -1 to the context"),
    "truncate": honoured(
        "true cuts each input to the context, and false refuses a longer one",
        values={**each("END NONE", honoured()), "START": refused("only an input's end is cut")},
    ),
    "truncation": spelling_of("truncate"),
    **each("truncation_side truncation_direction", refused("only an input's end is cut", neutral=("right", "Right"))),
    "add_special_tokens": refused("the model's special tokens frame every input", neutral=(True,)),
    **each("input_type task instruction", refused("choose one of the model's own prompts with prompt_name")),
    **each("messages chat_template chat_template_kwargs", refused("inputs are plain text", neutral=({},))),
    "lora_path": refused("the server loads no adapters"),
    "cache_salt": met("inputs are never cached"),
    "padding": left_out("inputs are never padded", neutral=("do_not_pad",)),
    "priority": left_out("callers take turns", neutral=(0,)),
    **each("request_id rid", left_out("send the header `X-Request-Id`")),
    "keep_alive": left_out("the model stays loaded"),
    **each("options provider mm_processor_kwargs media_io_kwargs", left_out("the server's own settings decide it")),
}

EMBEDDINGS = Shape(
    "Embeddings",
    {
        **INPUTS,
        **each("input dimensions", honoured()),
        "output_dimension": spelling_of("dimensions"),
        "encoding_format": honoured(
            values={**each("float base64", honoured()), **each("bytes bytes_only", refused("replies are JSON"))}
        ),
        **each("embed_dtype output_dtype embedding_type", refused(_FLOATS_ONLY, neutral=("float32", "float"))),
        "endianness": refused(_FLOATS_ONLY, neutral=("native", "little")),
        "embd_normalize": refused("vectors are scaled as the model's own pooling says", neutral=(2,)),
        "late_chunking": refused("each input is embedded alone", neutral=(False,)),
    },
)
CLASSIFY = Shape("Classify", {**INPUTS, "input": honoured()})

_PAIRS = each(
    "max_tokens_per_query max_tokens_per_doc", honoured("that text is cut first, and the cut is reported", neutral=(0,))
)
RERANK = Shape(
    "Rerank",
    {
        **INPUTS,
        **each("query documents top_n return_documents", honoured()),
        "top_k": spelling_of("top_n"),
        **_PAIRS,
        "max_chunks_per_doc": refused("a document is scored whole", neutral=(1,)),
        "rank_fields": refused("only a document's text is read", neutral=(["text"], [])),
    },
)
SCORE = Shape(
    "Score",
    {
        **INPUTS,
        **each("queries documents", honoured()),
        **each("text_1 data_1", spelling_of("queries")),
        **each("text_2 data_2 items", spelling_of("documents")),
        **_PAIRS,
        "encoding_format": refused("a score is a number", neutral=("float",)),
    },
)
