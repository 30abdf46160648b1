"""The flags of `vllm serve` that are not simply ours. Those that share a name with ours take more values here."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

from tokenmill.cli.compat.flag import (
    Flag,
    Translation,
    as_int,
    as_object,
    exported,
    honoured,
    ignored,
    only,
    refused,
    renamed,
)
from tokenmill.cli.compat.speculation import VLLM_SPECULATION
from tokenmill.params import MAX_LOGPROBS
from tokenmill.settings import ReasoningParser, ServeSettings, ToolParser
from tokenmill.settings.generation import is_jinja

_DTYPES = {"half": "float16", "float": "float32"}
# Values of --quantization that name how a checkpoint is stored, with how its `quant_method` may begin.
STORED_METHODS = {
    **dict.fromkeys(("awq", "awq_marlin", "auto_awq"), ("awq",)),
    **dict.fromkeys(("gptq", "gptq_marlin", "auto_gptq"), ("gptq",)),
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed"), ("modelopt",)),
    **dict.fromkeys(("mxfp4", "gpt_oss_mxfp4"), ("mxfp4",)),
    "moe_wna16": ("awq", "gptq"),
    "compressed-tensors": ("compressed-tensors",),
    "fbgemm_fp8": ("fbgemm_fp8",),
    "gguf": ("gguf",),
}
_ONLINE_METHODS = {
    **dict.fromkeys(("fp8_per_tensor", "fp8_per_block", "fp8_per_channel"), "fp8"),
    "int8_per_channel_weight_only": "int8",
}
_KV_DTYPES = {
    **dict.fromkeys(("fp8_e4m3", "fp8_e5m2", "fp8_per_token_head"), "fp8"),
    "int8_per_token_head": "int8",
    "bfloat16": "auto",
}
_TOOL_PARSERS = {
    **dict.fromkeys(("qwen3_xml", "mimo", "step3p5"), "qwen3_coder"),
    **dict.fromkeys(("qwen3_json", "granite4"), "hermes"),
    "llama4_json": "llama3_json",
}
# All of these read <think> and </think>.
_THINK_PARSERS = "deepseek_v3 deepseek_v4 glm45 glm47 kimi_k2 mimo minimax_m2 nano_v3 nemotron_v3 olmo3 step3 step3p5"
_REASONING_PARSERS = dict.fromkeys(_THINK_PARSERS.split(), "qwen3")
_FAST_LOADERS = ("hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "gguf")
_MAX_BATCHED_TOKENS = 65536
_MAX_IMAGES: int = ServeSettings.model_fields["max_images"].default
_REPLICAS = "Put several servers behind `tokenmill gateway`, or start a fleet with `tokenmill up`."
_ON_RAY = "To span machines, start a Ray cluster and run one command, with `--distributed-executor-backend ray`."
_HF_FILES = "Tokenmill reads only the Hugging Face files of a repository, and GGUF."
_ONE_GRAMMAR_BACKEND = "Grammars always use llguidance."
_FILE_FORMATS = f"`auto`, `hf`, `slow` and `mistral` are ignored. {_HF_FILES}"


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


@honoured(
    "--dtype",
    "value",
    "Also takes `half` and `float`. The cpu backend computes in float32, so there it means `--quantization none`.",
)
def _dtype(value: Any, translation: Translation) -> None:
    translation.set("dtype", _DTYPES.get(str(value), value), is_optional=True)


@honoured(
    "--quantization -q",
    "value",
    f"{_quoted(STORED_METHODS)} are checked against the checkpoint, which needs no flag. "
    f"{_quoted(_ONLINE_METHODS)} mean `fp8` or `int8`. On the cpu backend, `fp8` means `int8`.",
)
def _quantization(value: Any, translation: Translation) -> None:
    name = str(value)
    if name in STORED_METHODS:
        translation.defer("stored_method", name)
    elif name in _ONLINE_METHODS:
        translation.set("quantization", _ONLINE_METHODS[name])
        translation.note(f"{name} is read as {_ONLINE_METHODS[name]}, with Tokenmill's own grouping of scales.")
    else:
        translation.set("quantization", "none" if name == "None" else value)


@honoured(
    "--kv-cache-dtype",
    "value",
    f"Also takes {_quoted(_KV_DTYPES)}, as the type of that width. On the cpu backend, `fp8` means `int8`.",
)
def _kv_cache_dtype(value: Any, translation: Translation) -> None:
    ours = _KV_DTYPES.get(str(value), value)
    translation.set("kv_cache_dtype", ours, is_optional=True)
    if ours != value:
        translation.note(f"{value} is read as {ours}, which has the same width.")


def _parser_name(name: str, own: tuple[str, ...], others: dict[str, str]) -> str:
    if name in own:
        return name
    if name in others:
        return others[name]
    raise ValueError(
        f"{name} is not supported. The formats are {', '.join(own[1:])}. "
        "Without the flag, the format is detected from the chat template."
    )


@honoured("--tool-call-parser", "value", f"Optional. Also takes {_quoted(_TOOL_PARSERS)}.")
def _tool_call_parser(value: Any, translation: Translation) -> None:
    translation.set("tool_call_parser", _parser_name(str(value), get_args(ToolParser), _TOOL_PARSERS))


@honoured("--reasoning-parser", "value", f"Optional. Also takes {_quoted(_REASONING_PARSERS)}, as `qwen3`.")
def _reasoning_parser(value: Any, translation: Translation) -> None:
    translation.set("reasoning_parser", _parser_name(str(value), get_args(ReasoningParser), _REASONING_PARSERS))


@honoured(
    "--structured-outputs-config",
    "json",
    "`reasoning_parser` is `--reasoning-parser`. The backend and plugins are ignored, and other options are refused.",
)
def _structured_outputs_config(value: Any, translation: Translation) -> None:
    options = {key: each for key, each in as_object(value).items() if each}
    parser = options.pop("reasoning_parser", None)
    others = options.keys() - {"backend", "disable_fallback", "reasoning_parser_plugin"}
    if others:
        raise ValueError(f"{', '.join(sorted(others))} is not supported. Leave it out, as grammars have no options.")
    if parser:
        _reasoning_parser.apply(parser, translation)
    if options:
        translation.note(f"{', '.join(options)} ignored. {_ONE_GRAMMAR_BACKEND}")


@honoured("--chat-template", "value", "A file or a template's text. No templates are built in.")
def _chat_template(value: Any, translation: Translation) -> None:
    if isinstance(value, str) and not is_jinja(value) and not _exists(value):
        raise ValueError(
            f"there is no file {value:.200}, and no templates are built in. Without the flag, the model's own is used."
        )
    translation.set("chat_template", value)


def _exists(path: str) -> bool:
    try:
        return Path(path).expanduser().exists()
    except (OSError, RuntimeError):
        return False


@honoured("--load-format", "value", f"{_quoted(_FAST_LOADERS)} and `mistral` mean `auto`.")
def _load_format(value: Any, translation: Translation) -> None:
    if value in _FAST_LOADERS:
        translation.ignore("Tokenmill has one loader, which detects the format.")
    elif value == "mistral":
        translation.ignore(_HF_FILES)
    else:
        translation.set("load_format", value)


def _file_format(value: Any, translation: Translation) -> None:
    if value not in ("auto", "hf", "slow", "mistral"):
        raise ValueError(f"{value} is not supported. {_HF_FILES}")
    translation.ignore(_HF_FILES)


def _same_as(flag: str, setting: str) -> Flag:
    what = "MODEL" if setting == "model" else f"--{setting}"

    def apply(value: object, translation: Translation) -> None:
        if value != translation.given.get(f"--{setting}", "main"):
            raise ValueError(f"must be the same as {what}. The tokenizer and the config come from the model's files.")
        translation.ignore(f"It is the same as {what}.")

    return honoured(flag, "value", f"Only the same as `{what}`")(apply)


@honoured("--distributed-executor-backend", "value", "Also takes `uni`. It is ignored with one rank.")
def _executor(value: Any, translation: Translation) -> None:
    translation.set("distributed_executor_backend", "mp" if value == "uni" else value)


@honoured("--max-num-batched-tokens", "value", f"More than {_MAX_BATCHED_TOKENS:,} means that many.")
def _max_num_batched_tokens(value: Any, translation: Translation) -> None:
    if str(value).isdecimal() and as_int(value) > _MAX_BATCHED_TOKENS:
        translation.note(f"lowered to {_MAX_BATCHED_TOKENS:,}, the most in a step. Longer prompts are chunked.")
        value = _MAX_BATCHED_TOKENS
    translation.set("max_num_batched_tokens", value, is_optional=True)


@honoured("--allowed-origins", "values", "Also takes a JSON list.")
def _allowed_origins(value: Any, translation: Translation) -> None:
    words = value if isinstance(value, list) else [value]
    if len(words) == 1 and str(words[0]).startswith("["):
        try:
            words = json.loads(words[0])
        except (ValueError, TypeError, RecursionError):
            raise ValueError('should be origins, or a JSON list such as ["*"]') from None
    translation.set("allowed_origins", words)


@honoured(
    "--limit-mm-per-prompt",
    "json",
    "`image` is `--max-images`, and `video` is `--max-videos`. With no image and no video it is "
    "`--language-model-only`. No language model here takes audio.",
)
def _limit_mm_per_prompt(value: Any, translation: Translation) -> None:
    counts = {}
    for modality, limit in as_object(value).items():
        if modality not in ("image", "video", "audio"):
            raise ValueError(f"{modality} should be image, video or audio")
        # The other keys are sizes for vLLM's memory profiling.
        count = limit.get("count") if isinstance(limit, dict) else limit
        if count is not None:
            counts[modality] = as_int(count)
    if counts.get("audio"):
        translation.note("audio is ignored. No language model here takes audio, so such a request gets 400.")
    if counts.get("image") == 0 and not counts.get("video"):
        translation.set("language_model_only", True, is_optional=True)
        return
    if "video" in counts:
        translation.set("max_videos", counts["video"], is_optional=True)
    if "image" in counts:
        translation.set("max_images", counts["image"], is_optional=True)
    if counts.get("video"):
        translation.defer("room_for_videos", (counts.get("image", _MAX_IMAGES), counts["video"]))


@honoured("--mm-processor-kwargs", "json", "`max_soft_tokens` and `max_pixels` set `--max-image-tokens`.")
def _mm_processor_kwargs(value: Any, translation: Translation) -> None:
    options = as_object(value)
    others = options.keys() - {"max_soft_tokens", "max_pixels"}
    if others:
        raise ValueError(f"{', '.join(sorted(others))} is not supported. It takes max_soft_tokens and max_pixels.")
    if "max_soft_tokens" in options:
        translation.set("max_image_tokens", options["max_soft_tokens"], is_optional=True)
    if "max_pixels" in options:
        translation.defer("max_pixels", as_int(options["max_pixels"]))


@honoured("--media-io-kwargs", "json", "`video.num_frames` is `--video-frames`. Other keys are refused.")
def _media_io_kwargs(value: Any, translation: Translation) -> None:
    match as_object(value):
        case {"video": {"num_frames": int(count), **options}, **others} if count > 0 and not options and not others:
            translation.set("video_frames", count, is_optional=True)
        case _:
            raise ValueError("takes only video.num_frames, above 0. A fixed number of frames is sampled from a video.")


@honoured("--compilation-config -cc", "json", "A `cudagraph_mode` of `NONE` is `--enforce-eager`. The rest is ignored.")
def _compilation_config(value: Any, translation: Translation) -> None:
    options = {} if str(value).isdecimal() else as_object(value)
    if options.get("cudagraph_mode") in ("NONE", "none"):
        translation.set("enforce_eager", True, is_optional=True)
        translation.note("read as --enforce-eager. Its other keys are ignored, since nothing is compiled.")
    else:
        translation.ignore("Tokenmill does not use torch.compile.")


@honoured("--runner --task", "value", "`pooling` and `embed` serve a language model as an embedder.")
def _runner(value: Any, translation: Translation) -> None:
    if value in ("pooling", "embed", "embedding"):
        translation.defer("pools", True)
    elif value in ("auto", "generate", "classify", "score", "transcription"):
        translation.ignore("The task is detected from the model.")
    else:
        raise ValueError(f"{value} is not supported. The task is detected from the model.")


@honoured("--max-logprobs", "value", f"Ignored. The limit is {MAX_LOGPROBS}.")
def _max_logprobs(value: Any, translation: Translation) -> None:
    translation.ignore(f"The limit is always {MAX_LOGPROBS}, and a request for more gets 400.")


def _shared(name: str, *short: str) -> Flag:
    """One of ours that only tunes speed, and which vLLM takes for any model."""
    is_switch = ServeSettings.model_fields[name].annotation is bool
    names = " ".join([f"--{name.replace('_', '-')}", *short])
    return renamed(names, name, "switch" if is_switch else "value")


SHARED = [
    _shared("enforce_eager"),
    _shared("gpu_memory_utilization", "--device-memory-utilization"),
    _shared("enable_prefix_caching"),
    _shared("enable_expert_parallel", "-ep"),
    _shared("kv_cache_memory_bytes", "--kv-cache-memory"),
    _shared("max_num_seqs"),
]

VLLM: list[Flag] = [
    _dtype,
    _quantization,
    _kv_cache_dtype,
    _tool_call_parser,
    _reasoning_parser,
    _structured_outputs_config,
    _chat_template,
    _load_format,
    honoured("--tokenizer-mode", "value", _FILE_FORMATS)(_file_format),
    honoured("--config-format", "value", _FILE_FORMATS)(_file_format),
    _executor,
    _max_num_batched_tokens,
    _allowed_origins,
    *VLLM_SPECULATION,
    _limit_mm_per_prompt,
    _mm_processor_kwargs,
    _media_io_kwargs,
    _compilation_config,
    _runner,
    _max_logprobs,
    _same_as("--tokenizer", "model"),
    _same_as("--hf-config-path", "model"),
    _same_as("--tokenizer-revision", "revision"),
    renamed("--shutdown-timeout", "drain_timeout"),
    exported("--hf-token -hft", "HF_TOKEN"),
    exported("--download-dir", "HF_HUB_CACHE"),
    *ignored(
        "A repository's code is never run. A model that needs its own code is refused.",
        switches="--trust-remote-code",
        values="--code-revision",
    ),
    *ignored(
        "Plugins are never loaded. The formats of calls and reasoning are detected from the chat template.",
        values="--reasoning-parser-plugin --tool-parser-plugin",
    ),
    *ignored("Tool calls are always parsed.", switches="--enable-auto-tool-choice"),
    *ignored(
        "Prefill is always chunked, and `--target-itl-ms` sizes the chunks by time.",
        switches="--enable-chunked-prefill --disable-chunked-mm-input",
        values="--long-prefill-token-threshold --max-num-partial-prefills --max-long-partial-prefills "
        "--max-num-scheduled-tokens",
    ),
    *ignored(
        "Scheduling overlaps with the GPU whenever it can.",
        switches="--async-scheduling",
        values="--async-scheduling-depth --num-scheduler-steps",
    ),
    *ignored("A request's `priority` always counts.", values="--scheduling-policy"),
    *ignored("Each step's tokens are sent at once.", values="--stream-interval"),
    *ignored("A KV block always holds 16 tokens.", values="--block-size --mamba-block-size"),
    *ignored(
        "A preempted request is recomputed. `--kv-host-bytes` or `--kv-disk-path` keeps evicted prefixes.",
        values="--swap-space --kv-offloading-size --kv-offloading-backend",
    ),
    *ignored(
        "The KV cache has one layout, and `--kv-cache-memory-bytes` sizes it.",
        switches="--disable-hybrid-kv-cache-manager --kv-sharing-fast-prefill",
        values="--num-gpu-blocks-override --prefix-caching-hash-algo --mamba-cache-mode",
    ),
    *ignored("Recurrent state is always float32.", values="--mamba-cache-dtype --mamba-ssm-cache-dtype"),
    *ignored(
        "Tokenmill has its own kernels.",
        switches="--disable-cascade-attn --enable-flashinfer-autotune --disable-custom-all-reduce "
        "--enable-cumem-allocator",
        values="--attention-backend --moe-backend --linear-backend --mamba-backend --gdn-prefill-backend "
        "--all2all-backend --mm-encoder-attn-backend --performance-mode --model-impl",
        objects="--attention-config/-ac --kernel-config",
    ),
    *ignored(
        "Tokenmill does not use torch.compile, and chooses the sizes of its own CUDA graphs.",
        values="--optimization-level/-O --max-cudagraph-capture-size --max-seq-len-to-capture",
        lists="--cudagraph-capture-sizes --cuda-graph-sizes",
    ),
    *ignored(
        "Experts and ranks have one placement.",
        switches="--enable-eplb --enable-dbo --enable-ep-weight-filter",
        values="--expert-placement-strategy --decode-context-parallel-size/-dcp --prefill-context-parallel-size/-pcp",
        objects="--eplb-config",
    ),
    *ignored("Threads are pinned by `--cpu-threads-bind`, which is automatic.", switches="--numa-bind"),
    *ignored("The vision tower is never split across ranks.", values="--mm-encoder-tp-mode"),
    *ignored(
        "Images are cached once encoded, and `--image-cache-bytes` sizes that cache.",
        switches="--disable-mm-preprocessor-cache --skip-mm-profiling",
        values="--mm-processor-cache-gb --mm-processor-cache-type --mm-shm-cache-max-object-size-mb",
    ),
    *ignored(
        "A request can never read the server's files. Send media as data URLs.",
        values="--allowed-local-media-path --media-path",
    ),
    *ignored(
        "The form of a message's content is detected from the chat template.",
        switches="--interleave-mm-strings",
        values="--chat-template-content-format",
    ),
    *ignored(_ONE_GRAMMAR_BACKEND, values="--guided-decoding-backend"),
    *ignored(
        "Tokenmill has one loader, which detects the format.",
        switches="--use-tqdm-on-load",
        values="--safetensors-load-strategy --max-parallel-loading-workers",
        lists="--ignore-patterns",
        objects="--model-loader-extra-config",
    ),
    *ignored(
        "There is one replica, so nothing connects to it.",
        values="--data-parallel-address/-dpa --data-parallel-rpc-port/-dpp --data-parallel-backend/-dpb "
        "--master-addr --master-port",
    ),
    *ignored("There is one API process.", values="--api-server-count/-asc"),
    *ignored(
        "The access log has one line for each request, and never its text. `--access-log` says where it goes.",
        switches="--disable-log-requests --enable-log-requests --enable-log-outputs --disable-uvicorn-access-log",
        values="--max-log-len --uvicorn-log-level --log-level --disable-access-log-for-endpoints",
    ),
    *ignored("Statistics are always at `/metrics`, and never in the log.", switches="--disable-log-stats"),
    *ignored(
        "This is always on.",
        switches="--enable-prompt-tokens-details --enable-request-id-headers --enable-server-load-tracking "
        "--enable-tokenizer-info-endpoint",
    ),
    *ignored("The server has no such routes.", switches="--disable-fastapi-docs --enable-sleep-mode"),
    *ignored(
        "`--allowed-origins` is the one setting for CORS.",
        switches="--allow-credentials",
        values="--allowed-methods --allowed-headers",
    ),
    only("--data-parallel-size -dp", "1", _REPLICAS),
    only("--data-parallel-size-local -dpl", "1", _REPLICAS),
    *refused(
        _REPLICAS,
        switches="--data-parallel-hybrid-lb/-dph --data-parallel-external-lb/-dpe",
        values="--data-parallel-rank/-dpn --data-parallel-start-rank/-dpr",
    ),
    only("--nnodes -n", "1", f"{_ON_RAY} For a limit on output, use `--default-max-tokens`."),
    only("--node-rank -r", "0", _ON_RAY),
    *refused(_ON_RAY, switches="--headless"),
    *refused(
        "Use `--role prefill` and `--role decode`, behind `tokenmill gateway`. vLLM's connectors cannot reach them.",
        objects="--kv-transfer-config --kv-events-config",
    ),
    *refused(
        "LoRA adapters are not served. Merge the adapter into the model.",
        switches="--enable-lora --fully-sharded-loras",
        values="--max-loras --max-lora-rank --max-cpu-loras --lora-dtype",
        lists="--lora-modules",
    ),
    *refused(
        "Tokenmill runs no plugins.",
        values="--middleware --worker-cls --worker-extension-cls --scheduler-cls --io-processor-plugin",
        lists="--logits-processors",
    ),
    *refused("The server runs no tools. The client must run them.", values="--tool-server"),
    only("--cpu-offload-gb", "0", "All weights stay on one kind of device."),
    only("--logprobs-mode", "raw_logprobs", "Log probabilities are the model's own, before any sampling setting."),
    only("--response-role", "assistant", "A reply's role is always assistant."),
    *refused(
        "Change the model's config with `--hf-overrides`.",
        switches="--disable-sliding-window",
        values="--rope-scaling --rope-theta",
    ),
    *refused("Pooling follows the model's own files.", objects="--pooler-config --override-pooler-config"),
    *refused(
        "Requests and replies have no such form here.",
        switches="--skip-tokenizer-init --enable-prompt-embeds --enable-mm-embeds --return-tokens-as-token-ids "
        "--trust-request-chat-template --enable-force-include-usage --exclude-tools-when-tool-choice-none",
    ),
    *refused("Put a reverse proxy in front for this.", values="--uds --root-path --ssl-ca-certs --ssl-ciphers"),
    only("--ssl-cert-reqs", "0", "Put a reverse proxy in front to check clients' certificates."),
]
