"""Every setting, declared once. Flags, YAML keys, `LLM(...)` and the docs' table derive from these."""

import json
import re
from pathlib import Path
from typing import Annotated, Literal, Self, cast, get_args
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tokenmill.settings.addresses import is_host
from tokenmill.settings.cpu_lists import cpus_of_ranks, threads_bind
from tokenmill.settings.generation import GenerationOverrides, TemplateKwargs, TemplateSource
from tokenmill.settings.media import MediaSettings
from tokenmill.settings.units import Fraction, Milliseconds, PlainSeconds
from tokenmill.settings.values import Amount, Bytes, Count, Location, Names, Section, Text, Tokens, Whole
from tokenmill.settings.yaml_dialect import as_boolean

Quantization = Literal["int8", "int4", "fp8", "none"]
KvDtype = Literal["float16", "int8", "fp8"]
ToolParser = Literal[
    "auto", "hermes", "qwen3_coder", "gemma4", "lfm2", "llama3_json", "mistral", "granite", "openai", "generic"
]
ReasoningParser = Literal["auto", "qwen3", "deepseek_r1", "mistral", "gemma4", "openai_gptoss", "none"]


def _patterns(rules: list[str]) -> list[str]:
    for rule in rules:
        pattern, _, precision = rule.rpartition("=")
        if not pattern or precision not in get_args(Quantization):
            raise ValueError(f"{rule!r} should be a pattern, then =, then int8, int4, fp8 or none")
    return rules


class ModelSettings(Section):
    model: Text = Field(description="A Hub id, a folder, a GGUF file, or ID:TYPE for a GGUF file on the Hub.")
    revision: Text | None = Field(
        default=None, description="The Hub branch, tag or commit. Unset: the one pinned by pull."
    )
    quantization: Literal["auto", "int8", "int4", "fp8", "none"] = Field(
        default="auto",
        description="The precision to which wider weights are quantized at load. none keeps the checkpoint's own. "
        "auto is none on the torch backend and for GGUF and pre-quantized models, and otherwise int8.",
    )
    layer_quantization: Annotated[Names, AfterValidator(_patterns)] = Field(
        default=[],
        description="PATTERN=PRECISION for the matrices that match, such as '*.down_proj=int8'; repeat for more.",
    )
    calibrate: bool = Field(
        default=True,
        description="Calibrate int4 weights on a short built-in text, when they are packed. Only on the cpu backend.",
    )
    kv_cache_dtype: Literal["auto", "float16", "int8", "fp8"] = Field(
        default="auto", description="The precision of the KV cache. auto is 16 bits."
    )
    threads: Count | None = Field(
        default=None,
        le=1024,
        description="Compute threads. Unset: follows CPU affinity and the cgroup quota.",
    )
    instruction_set: Literal["auto", "amx-bf16", "amx", "avx512", "avx2", "i8mm", "neon", "portable"] = Field(
        default="auto",
        description="The instruction set of the CPU kernels. auto is the fastest available, but never amx-bf16. "
        "avx512 turns AMX off, and neon turns i8mm off.",
    )

    @property
    def patterns(self) -> tuple[tuple[str, Quantization], ...]:
        rules = (rule.rpartition("=") for rule in self.layer_quantization)
        return tuple((pattern, cast(Quantization, precision)) for pattern, _, precision in rules)

    def precision(self, as_stored: bool = False) -> Quantization:
        if self.quantization == "auto":
            if as_stored:
                return "none"
            return "int8"
        return self.quantization

    @property
    def kv_dtype(self) -> KvDtype:
        if self.kv_cache_dtype == "auto":
            return "float16"
        return self.kv_cache_dtype


class QualitySettings(ModelSettings):
    text: Location | None = Field(default=None, description="A UTF-8 file to score. Unset: Python's help topics.")
    context: Count = Field(default=512, ge=4, description="Tokens per chunk. The second half of each is scored.")
    chunks: Count = Field(default=8, description="The most chunks to take from the start of the text.")


def _switch(value: object) -> object:
    is_on = as_boolean(value)
    if is_on is None:
        return value
    return "auto" if is_on else "off"


def _counts(value: object) -> object:
    """Also from a YAML list."""
    if value is None:
        return None
    if not isinstance(value, list | tuple):
        value = str(value).split(",")
    words = [str(each).strip() for each in value]
    if not words or not all(re.fullmatch(r"[1-9][0-9]{0,5}", word) for word in words):
        raise ValueError("should be a number of layers for each stage, such as 18,14")
    return ",".join(words)


def _overrides(value: object) -> object:
    """Also from a mapping, in YAML or Python."""
    if value is None:
        return None
    try:
        overrides = json.loads(value) if isinstance(value, str) else value
        text = json.dumps(overrides, sort_keys=True, allow_nan=False)
    except (ValueError, TypeError, RecursionError):
        overrides = None
    if not isinstance(overrides, dict):
        raise ValueError('should be a JSON object, such as {"num_hidden_layers": 4}')
    if "vision_config" in overrides:
        raise ValueError("cannot change vision_config")
    return text if overrides else None


class EngineSettings(ModelSettings):
    load_format: Literal["auto", "dummy"] = Field(
        default="auto",
        description="dummy runs the real kernels on random weights of the model's shapes, and downloads none. "
        "Speed and memory are real, and replies are noise.",
    )
    hf_overrides: Annotated[str | None, BeforeValidator(_overrides)] = Field(
        default=None, description="A JSON object of changes to the model's config.json, such as its num_hidden_layers."
    )
    backend: Literal["auto", "cpu", "torch"] = Field(
        default="auto",
        description="cpu runs the native kernels, and torch runs PyTorch. "
        "auto is torch if a GPU is usable and no setting needs cpu.",
    )
    device: Literal["auto", "cpu", "cuda"] = Field(default="auto", description="Where to run. auto prefers a GPU.")
    cpu_threads_bind: Annotated[Text, BeforeValidator(threads_bind)] = Field(
        default="auto",
        description="Pins the cpu backend's threads, and places weights on their NUMA nodes: auto, nobind, or CPUs "
        "such as 0-31, with a list for each rank. auto does so on a large machine whose cores the engine fills.",
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        default="auto", description="The torch backend's float type. auto is bfloat16 if the device supports it."
    )
    kernels: Literal["auto", "triton", "plain"] = Field(
        default="auto",
        description="The torch backend's kernels. Triton's are checked against plain PyTorch at start. "
        "If they fail, auto serves on plain PyTorch and triton refuses to start.",
    )
    gpu_memory_utilization: Fraction = Field(
        default=0.9, gt=0, le=1, description="The share of the GPU's memory for weights, activations and KV together."
    )
    enforce_eager: bool = Field(default=False, description="Turn CUDA graphs off.")
    tensor_parallel_size: Count = Field(
        default=1, le=1024, description="The number of ranks across which each layer is split. Needs PyTorch."
    )
    pipeline_parallel_size: Count = Field(
        default=1, le=1024, description="The number of pipeline stages. Each holds some of the layers."
    )
    pipeline_layers: Annotated[Text | None, BeforeValidator(_counts)] = Field(
        default=None, description="The number of layers in each stage, such as 18,14. Unset: balanced by weight size."
    )
    enable_expert_parallel: bool = Field(
        default=False, description="Give each tensor-parallel rank whole MoE experts, instead of a slice of each."
    )
    distributed_executor_backend: Literal["mp", "ray"] = Field(
        default="mp", description="Where ranks run: mp for local processes, or ray for a running Ray cluster."
    )
    rank_timeout: PlainSeconds = Field(
        default=30, ge=1, le=86400, description="Seconds without a response from a rank, after which all ranks restart."
    )
    max_model_len: Tokens | None = Field(
        default=None,
        description="The context limit, in tokens of prompt plus output, such as 4096, 4K or auto. "
        "Unset: the model's limit, or the longest that fits. With LongRoPE, the original context.",
    )
    max_num_seqs: Count = Field(
        default=64, le=4096, description="The most sequences that run at once. On a GPU, 256 unless set."
    )
    max_num_batched_tokens: Count = Field(
        default=512, le=65536, description="The most tokens in one step. On a GPU, 8192 unless set."
    )
    target_itl_ms: Milliseconds | None = Field(
        default=None,
        ge=1,
        description="The inter-token latency (ITL) target, which bounds the time of a step. "
        "Unset: about 250, or more for a slow model.",
    )
    speculate: Annotated[Text, BeforeValidator(_switch)] = Field(
        default="auto",
        description="Speculative decoding: auto, off, ngram, suffix, mtp, or the Hub id or folder of a drafter.",
    )
    max_draft_tokens: Annotated[Count, Field(le=24)] = Field(
        default=24, description="The most draft tokens for a sequence in a step. The engine chooses up to this many."
    )
    suffix_cache_bytes: Amount | None = Field(
        default=None,
        description="Memory for the earlier prompts and replies that suffix drafts come from, such as 256MiB. "
        "0 keeps none. Unset: 1/256 of the memory budget, up to 64MiB.",
    )
    default_max_tokens: Count | None = Field(
        default=None,
        description="The output token limit for a request that sets none. "
        "Unset: the model's own default. If it has none, 2048, or 16384 with tools or reasoning.",
    )
    kv_cache_memory_bytes: Bytes | None = Field(
        default=None,
        description="The size of the KV cache, such as 4GiB. Unset: sized from the memory that the weights leave.",
    )
    max_memory_bytes: Bytes | None = Field(
        default=None,
        description="A ceiling on all memory. Unset: what the machine and the cgroup have free.",
    )
    weight_cache: bool = Field(
        default=True, description="Cache the packed weights on disk, so that later starts are faster."
    )
    enable_prefix_caching: bool = Field(default=True, description="Reuse the KV of repeated prefixes.")
    kv_host_bytes: Bytes | None = Field(
        default=None,
        description="Host memory to which the torch backend offloads evicted KV blocks, such as 32GiB. Unset: none.",
    )
    kv_disk_path: Location | None = Field(
        default=None,
        description="A folder for the KV disk tier, which keeps prefixes across eviction and restarts. Unset: none.",
    )
    kv_disk_bytes: Bytes = Field(default=10 << 30, description="The size limit of the KV disk tier.")
    seed: Whole | None = Field(
        default=None,
        ge=0,
        lt=2**64,
        description="Seeds the requests that have no seed, in order of arrival, so that a run can be repeated. "
        "Unset: random.",
    )
    generation_config: Text = Field(
        default="auto",
        description="The source of sampling defaults: auto for the model's generation_config.json, "
        "vllm for none, or a folder that holds such a file.",
    )
    override_generation_config: GenerationOverrides = Field(
        default=None,
        description="A JSON object of sampling defaults, such as temperature and top_p. "
        "Its max_new_tokens limits every request.",
    )
    default_thinking_token_budget: Whole | None = Field(
        default=None,
        ge=0,
        lt=2**31,
        description="The thinking budget of a chat request that sets no budget or effort. Unset: no limit.",
    )
    chat_template: TemplateSource | None = Field(
        default=None, description="A Jinja file, or its text, to use instead of the model's chat template."
    )
    default_chat_template_kwargs: TemplateKwargs = Field(
        default=None,
        description="A JSON object of variables for the chat template, such as enable_thinking. A request's own win.",
    )
    tool_call_parser: ToolParser = Field(
        default="auto", description="The model's tool call format. auto detects it from the chat template."
    )
    reasoning_parser: ReasoningParser = Field(
        default="auto", description="The model's reasoning format. auto detects it from the chat template."
    )
    simulate: bool = Field(default=False, description="Load no weights, and produce made-up text at set speeds.")
    simulate_step_ms: Milliseconds = Field(default=20, ge=0, description="The fixed time of a simulated step.")
    simulate_token_ms: Milliseconds = Field(
        default=1, ge=0, description="The time each token adds to a simulated step."
    )
    simulate_output_tokens: Count = Field(default=64, description="The length of an unscripted simulated reply.")
    simulate_script: Location | None = Field(default=None, description="A YAML file of simulated replies.")

    @model_validator(mode="after")
    def _check_simulation(self) -> Self:
        for name in sorted(self.model_fields_set):
            if name.startswith("simulate_") and not self.simulate:
                raise ValueError(f"--{name.replace('_', '-')} has no effect without --simulate")
        if self.simulate and self.has_random_weights:
            raise ValueError("--load-format dummy runs a model and --simulate runs none, so give only one")
        if self.simulate and (self.draft_model or self.kv_disk_path):
            raise ValueError("a draft model and --kv-disk-path need real weights, which --simulate does not load")
        return self

    @model_validator(mode="after")
    def _check_disk(self) -> Self:
        if "kv_disk_bytes" in self.model_fields_set and not self.kv_disk_path:
            raise ValueError("--kv-disk-bytes has no effect without --kv-disk-path")
        if self.kv_disk_path and self.kv_host_bytes:
            raise ValueError("--kv-disk-path and --kv-host-bytes cannot be combined")
        if (self.kv_disk_path or self.kv_host_bytes) and not self.enable_prefix_caching:
            raise ValueError(f"--kv-{'disk-path' if self.kv_disk_path else 'host-bytes'} needs prefix caching")
        return self

    @model_validator(mode="after")
    def _check_ranks(self) -> Self:
        if self.stage_layers and len(self.stage_layers) != self.pipeline_parallel_size:
            raise ValueError(f"--pipeline-layers needs --pipeline-parallel-size {len(self.stage_layers)}")
        if self.enable_expert_parallel and self.tensor_parallel_size == 1:
            raise ValueError("--enable-expert-parallel needs a --tensor-parallel-size over 1")
        for flag, is_set in (
            ("--distributed-executor-backend ray", self.distributed_executor_backend == "ray"),
            ("--rank-timeout", "rank_timeout" in self.model_fields_set),
        ):
            if is_set and self.ranks == 1:
                raise ValueError(f"{flag} has no effect without --tensor-parallel-size or --pipeline-parallel-size")
        if self.ranks > 1 and self.kv_host_bytes:
            raise ValueError("--kv-host-bytes works on one rank only")
        return self

    @model_validator(mode="after")
    def _check_bound_cpus(self) -> Self:
        lists = self.bound_cpus
        if lists and len(lists) != self.ranks:
            raise ValueError(
                f"--cpu-threads-bind needs a list for each rank, separated by |, so {self.ranks} and not {len(lists)}"
            )
        if self.threads and any(len(cpus) != self.threads for cpus in lists):
            raise ValueError(
                f"--cpu-threads-bind runs a thread on each CPU, so it must name {self.threads} (--threads)"
            )
        named = [cpu for cpus in lists for cpu in cpus]
        if len(set(named)) < len(named) and self.distributed_executor_backend != "ray":
            raise ValueError("--cpu-threads-bind gives two ranks the same CPU")
        return self

    @property
    def bound_cpus(self) -> list[list[int]]:
        """For each rank. Empty unless `--cpu-threads-bind` names them."""
        return cpus_of_ranks(self.cpu_threads_bind)

    @property
    def has_random_weights(self) -> bool:
        return self.load_format == "dummy"

    @property
    def ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def stage_layers(self) -> tuple[int, ...]:
        if not self.pipeline_layers:
            return ()
        return tuple(map(int, self.pipeline_layers.split(",")))

    @property
    def draft_model(self) -> str | None:
        if self.speculate in ("auto", "off", "ngram", "suffix", "mtp"):
            return None
        return self.speculate


class BatchSettings(EngineSettings):
    served_model_name: Names = Field(
        default=[], description="The model name that requests use; repeat for aliases. Unset: MODEL."
    )

    @property
    def names(self) -> list[str]:
        return self.served_model_name or [self.model]


def _check_origins(origins: list[str]) -> list[str]:
    for origin in origins:
        parts = urlsplit(origin)
        # A desktop app's own page may have no host.
        if origin in ("*", "file://"):
            continue
        if not parts.netloc or origin != f"{parts.scheme}://{parts.netloc.lower()}":
            raise ValueError(f"{origin!r} is not an origin; write it like https://app.example.com, or *")
    return origins


Origins = Annotated[Names, AfterValidator(_check_origins)]


def _check_collector(text: str) -> str:
    if urlsplit(text).scheme not in ("http", "https") or not urlsplit(text).hostname:
        raise ValueError("should be an OTLP/HTTP URL, such as http://127.0.0.1:4318/v1/traces")
    if urlsplit(text).path.strip("/"):
        return text
    return text.rstrip("/") + "/v1/traces"


Collector = Annotated[Text, AfterValidator(_check_collector)]


class ServerSettings(MediaSettings):
    """The HTTP server's own. It is handed its model, and that model's settings with it."""

    host: Text = Field(default="127.0.0.1", description="The address to listen on.")
    port: Whole = Field(default=8000, ge=0, le=65535, description="The port to listen on. 0 picks a free one.")
    api_key: Names = Field(
        default=[],
        repr=False,
        description="A key that clients must present; repeat for several. Unset: TOKENMILL_API_KEY, if any.",
    )
    allow_unauthenticated: bool = Field(default=False, description="Allow a non-loopback address with no API key.")
    allowed_origins: Origins = Field(
        default=[], description="A web origin that may call the API; repeat for several, or give *."
    )
    ssl_certfile: Location | None = Field(default=None, description="A PEM certificate chain, to serve HTTPS.")
    ssl_keyfile: Location | None = Field(
        default=None, description="The PEM private key, if it is not in the certificate file."
    )
    max_num_queued_reqs: Count = Field(
        default=256, description="The most sequences running plus waiting. Further requests get 503."
    )
    target_ttft_ms: Milliseconds | None = Field(
        default=None,
        ge=1,
        description="The time to first token (TTFT) target. Requests that the queue would make miss it get 503. "
        "Unset: all wait their turn.",
    )
    max_body_bytes: Bytes = Field(
        default=8 << 20,
        description="The largest request body. With images or audio, 32MiB unless set.",
    )
    store_responses: bool = Field(
        default=True, description="Keep replies of the Responses API in memory, for later requests to refer to."
    )
    response_store_bytes: Bytes = Field(default=32 << 20, description="The most memory that stored responses hold.")
    response_ttl: PlainSeconds = Field(default=3600, gt=0, description="Seconds for which a response stays stored.")
    request_timeout: PlainSeconds | None = Field(
        default=None, gt=0, description="Seconds that any generation may take. Unset: no limit."
    )
    keep_alive_interval: PlainSeconds = Field(
        default=10, gt=0, description="Seconds of silence after which a stream gets a keep-alive."
    )
    client_timeout: PlainSeconds = Field(
        default=30,
        gt=0,
        description="Seconds that a client may pause in sending or reading before it is cut off.",
    )
    stall_timeout: PlainSeconds = Field(
        default=120,
        gt=0,
        description="Seconds with work but no finished step, after which the engine restarts.",
    )
    drain_timeout: PlainSeconds = Field(
        default=30, ge=0, description="Seconds that open requests get to finish after SIGTERM."
    )
    role: Literal["prefill", "decode"] | None = Field(
        default=None,
        description="This server's role in disaggregated serving. Unset: it does both, and transfers no KV.",
    )
    kv_transfer_key: Text | None = Field(
        default=None,
        repr=False,
        description="A secret of 16 characters or more, shared by prefill and decode servers. "
        "Unset: TOKENMILL_KV_TRANSFER_KEY.",
    )
    kv_transfer_port: Whole = Field(
        default=0,
        ge=0,
        le=65535,
        description="The port on --host at which a prefill server offers KV. 0 picks a free one.",
    )
    kv_transfer_address: Text | None = Field(
        default=None,
        description="The host at which decode servers reach this prefill server. Unset: the one that the gateway uses.",
    )
    kv_transfer_timeout: PlainSeconds = Field(
        default=10,
        gt=0,
        le=86400,
        description="Seconds that a decode server waits for a prompt's KV, before computing it locally.",
    )
    access_log: Location | None = Field(
        default=None, description="A file to append the access log to. Unset: standard output."
    )
    otlp_traces_endpoint: Collector | None = Field(
        default=None, description="An OTLP/HTTP collector for request traces. Unset: no tracing."
    )
    profile: bool = Field(default=False, description="Time every step, and report at shutdown.")
    profile_trace: Location = Field(
        default=Path("tokenmill-trace.json"), description="Where --profile writes its Chrome trace."
    )


class ServeSettings(ServerSettings, BatchSettings):
    """The flags of `tokenmill serve`: a server's and its engine's."""

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if self.profile and self.simulate:
            raise ValueError("--profile times the kernels, which --simulate does not run")
        if self.profile and self.draft_model:
            raise ValueError("--profile times one model, so it cannot be used with a draft model")
        if self.profile and self.ranks > 1:
            raise ValueError("--profile works on one rank only")
        if "profile_trace" in self.model_fields_set and not self.profile:
            raise ValueError("--profile-trace has no effect without --profile")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("--ssl-keyfile needs --ssl-certfile")
        return self

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        owners = {"port": "prefill", "address": "prefill", "timeout": "decode"}
        for name, role in owners.items():
            if f"kv_transfer_{name}" in self.model_fields_set and self.role != role:
                raise ValueError(f"--kv-transfer-{name} has no effect without --role {role}")
        if self.kv_transfer_address is not None and not is_host(self.kv_transfer_address):
            raise ValueError("--kv-transfer-address should be a host name or an IP address, with no port")
        if self.role and len(self.kv_transfer_key or "") < 16:
            raise ValueError("--role needs --kv-transfer-key or TOKENMILL_KV_TRANSFER_KEY, of 16 characters or more")
        if self.role and not self.enable_prefix_caching:
            raise ValueError("--role needs prefix caching")
        return self
