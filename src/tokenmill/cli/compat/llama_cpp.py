"""The everyday flags of `llama-server`."""

from pathlib import Path
from typing import Any

from tokenmill.cli.compat.flag import (
    Flag,
    Translation,
    as_float,
    as_int,
    as_object,
    honoured,
    ignored,
    only,
    refused,
    renamed,
)
from tokenmill.cli.compat.speculation import LLAMA_SPECULATION
from tokenmill.textfiles import decode_text

_DEFAULT_TYPE = "Q4_K_M"
_KV_BITS = {"f32": 16, "f16": 16, "bf16": 16, "q8_0": 8}
_NO_SAMPLER = "There is no such sampler here."
_ONE_DEVICE = "The whole model runs on a GPU if one is usable, and otherwise on the CPU. `--device` chooses."


def _words(value: object) -> list[str]:
    return [word.strip() for word in str(value).split(",") if word.strip()]


def _extend(setting: str, words: list[str], translation: Translation) -> None:
    """A file may have given the setting as one word."""
    earlier = translation.values.get(setting, [])
    translation.set(setting, [*(earlier if isinstance(earlier, list) else [earlier]), *words])


@honoured("-hf -hfr --hf-repo", "value", f"`MODEL`, as `org/name:TYPE`. With no type or file, `{_DEFAULT_TYPE}`.")
def _hf_repo(value: Any, translation: Translation) -> None:
    if "--model" in translation.given:
        raise ValueError("names a second model. Give only one.")
    repository, _, tag = str(value).partition(":")
    translation.set("model", f"{repository}:{translation.given.get('-hff') or tag or _DEFAULT_TYPE}")


@honoured("-hff --hf-file", "value", "The file in that repository")
def _hf_file(value: Any, translation: Translation) -> None:
    if "-hf" not in translation.given:
        raise ValueError("needs -hf.")


@honoured("--offline", "switch", "Sets `HF_HUB_OFFLINE`")
def _offline(value: Any, translation: Translation) -> None:
    if value:
        translation.environment["HF_HUB_OFFLINE"] = "1"


@honoured("-a --alias", "value", "`--served-model-name`. A request that names any other model gets 404.")
def _alias(value: Any, translation: Translation) -> None:
    _extend("served_model_name", _words(value), translation)


@honoured(
    "-c --ctx-size",
    "value",
    "`--max-model-len`, up to the model's limit. As there, it is divided by the number of slots unless KV is unified.",
)
def _ctx_size(value: Any, translation: Translation) -> None:
    num_tokens = as_int(value)
    num_slots = str(translation.given.get("-np", 1))
    if num_tokens == 0:
        translation.unset("max_model_len")
        return
    if num_slots.isdecimal() and int(num_slots) > 1 and not translation.given.get("-kvu"):
        num_tokens //= int(num_slots)
        translation.note(f"each of {num_slots} requests gets {num_tokens:,} tokens. With -kvu, one may take them all.")
    translation.set("max_model_len", num_tokens)
    translation.defer("context_is_ceiling", True)


@honoured("-kvu --kv-unified", "switch", "Keeps the context from being divided. KV is always in one pool.")
def _kv_unified(value: Any, translation: Translation) -> None:
    if "-c" not in translation.given:
        translation.ignore("All requests always share one KV cache.")


def _unless_negative(names: str, setting: str, remark: str = "") -> Flag:
    """llama-server reads a negative number as automatic."""

    def apply(value: object, translation: Translation) -> None:
        if str(value) in ("-1", "-2"):
            translation.unset(setting)
        else:
            translation.set(setting, value, is_optional=True)

    return honoured(names, "value", f"`--{setting.replace('_', '-')}`{remark}")(apply)


@honoured("-ngl --gpu-layers --n-gpu-layers", "value", "0 is `--device cpu`. Any other value is ignored.")
def _gpu_layers(value: Any, translation: Translation) -> None:
    if str(value) == "0":
        translation.set("device", "cpu")
    else:
        translation.ignore(_ONE_DEVICE.replace("`", ""))


@honoured("--device -dev", "value", "Also takes `none` for the CPU, and `CUDA0`")
def _device(value: Any, translation: Translation) -> None:
    translation.set("device", {"none": "cpu", "CUDA0": "cuda"}.get(str(value), value))


def _cache_type(names: str, other: str) -> Flag:
    def apply(value: object, translation: Translation) -> None:
        if str(value) not in _KV_BITS:
            raise ValueError(f"{value} is not supported. The narrowest KV type is q8_0.")
        if _KV_BITS[str(value)] == 16:
            translation.ignore("The KV cache has 16 bits by default.")
        elif translation.given.get(other) == value:
            translation.set("kv_cache_dtype", "fp8", is_optional=True)
        else:
            translation.ignore("Keys and values have one type, so both stay at 16 bits unless both are q8_0.")

    return honoured(names, "value", "`q8_0` for both keys and values is an 8-bit `--kv-cache-dtype`")(apply)


def _sampling_default(names: str, key: str, remark: str = "") -> Flag:
    def apply(value: object, translation: Translation) -> None:
        number = as_int(value) if key == "top_k" else as_float(value)
        translation.merge("override_generation_config", {key: number})

    return honoured(names, "value", f"`{key}` in `--override-generation-config`{remark}")(apply)


@honoured("--chat-template-kwargs", "json", "`--default-chat-template-kwargs`")
def _chat_template_kwargs(value: Any, translation: Translation) -> None:
    translation.merge("default_chat_template_kwargs", as_object(value))


@honoured("-rea --reasoning", "value", "`enable_thinking` in `--default-chat-template-kwargs`")
def _reasoning(value: Any, translation: Translation) -> None:
    if value in ("on", "off", "true", "false", "1", "0"):
        translation.merge("default_chat_template_kwargs", {"enable_thinking": value in ("on", "true", "1")})
    elif value != "auto":
        raise ValueError("should be on, off or auto")


@honoured("--reasoning-effort", "value", "`reasoning_effort` in `--default-chat-template-kwargs`")
def _reasoning_effort(value: Any, translation: Translation) -> None:
    if value != "default":
        translation.merge("default_chat_template_kwargs", {"reasoning_effort": value})


@honoured("--reasoning-format", "value", "`none` is `--reasoning-parser none`. `auto` and `deepseek` are the default.")
def _reasoning_format(value: Any, translation: Translation) -> None:
    if value == "none":
        translation.set("reasoning_parser", "none")
    elif value in ("auto", "deepseek"):
        translation.ignore("Reasoning is parsed by default.")
    else:
        raise ValueError(f"{value} is not supported. It takes none, auto or deepseek.")


@honoured("--no-mmproj --no-mmproj-auto", "switch", "`--language-model-only`")
def _no_mmproj(value: Any, translation: Translation) -> None:
    translation.set("language_model_only", value, is_optional=True)


@honoured("--embedding --embeddings", "switch", "`--convert embed`, for a language model. Embedders are detected.")
def _embeddings(value: Any, translation: Translation) -> None:
    translation.defer("pools", value)


@honoured("--cache-prompt", "switch", "`--enable-prefix-caching`")
def _cache_prompt(value: Any, translation: Translation) -> None:
    translation.set("enable_prefix_caching", value, is_optional=True)


def _add_keys(keys: list[str], translation: Translation) -> None:
    # A server must not start open because its keys were lost.
    if not keys:
        raise ValueError("has no key.")
    _extend("api_key", keys, translation)


@honoured("--api-key", "values", "Split at commas, if the command has another of llama-server's flags")
def _api_key(value: Any, translation: Translation) -> None:
    _add_keys([key for each in value for key in _words(each)], translation)


@honoured("--api-key-file", "value", "`--api-key`, for each line")
def _api_key_file(value: Any, translation: Translation) -> None:
    try:
        lines = decode_text(Path(value).expanduser().read_bytes()).splitlines()
    except (OSError, UnicodeError) as error:
        raise ValueError(f"cannot read {value}: {getattr(error, 'strerror', 'it is not UTF-8')}.") from None
    _add_keys([line.strip() for line in lines if line.strip() and not line.startswith("#")], translation)


@honoured("--cors-origins", "value", "`--allowed-origins`")
def _cors_origins(value: Any, translation: Translation) -> None:
    translation.set("allowed_origins", _words(value))


LLAMA_CPP: list[Flag] = [
    honoured("--model -m", "value", "`MODEL`")(lambda value, translation: translation.set("model", value)),
    _hf_repo,
    _hf_file,
    _offline,
    _alias,
    _ctx_size,
    _kv_unified,
    _unless_negative("-np --parallel", "max_num_seqs"),
    _unless_negative("--predict -n --n-predict", "default_max_tokens", ", which a request may exceed"),
    _unless_negative("--threads -t", "threads"),
    renamed("-ub --ubatch-size", "max_num_batched_tokens"),
    _gpu_layers,
    _device,
    _cache_type("-ctk --cache-type-k", "-ctv"),
    _cache_type("-ctv --cache-type-v", "-ctk"),
    _cache_prompt,
    _unless_negative("--seed -s", "seed", ", so requests differ from each other but a run can be repeated"),
    _sampling_default("--temp --temperature", "temperature"),
    _sampling_default("--top-k", "top_k"),
    _sampling_default("--top-p", "top_p"),
    _sampling_default("--min-p", "min_p"),
    _sampling_default("--repeat-penalty", "repetition_penalty", ". It counts the whole prompt and output."),
    _sampling_default("--presence-penalty", "presence_penalty", ". It counts the whole output."),
    _sampling_default("--frequency-penalty", "frequency_penalty", ". It counts the whole output."),
    renamed("--chat-template-file", "chat_template"),
    _chat_template_kwargs,
    _reasoning,
    _reasoning_effort,
    _unless_negative("--reasoning-budget", "default_thinking_token_budget"),
    _reasoning_format,
    *LLAMA_SPECULATION,
    renamed("--mmproj -mm", "mmproj"),
    _no_mmproj,
    renamed("--image-max-tokens", "max_image_tokens"),
    _embeddings,
    _api_key,
    _api_key_file,
    renamed("--ssl-cert-file", "ssl_certfile"),
    renamed("--ssl-key-file", "ssl_keyfile"),
    _cors_origins,
    renamed("-to --timeout", "client_timeout"),
    *ignored("The model's Jinja template is always used.", switches="--jinja"),
    *ignored("Continuous batching is always on.", switches="-cb/--cont-batching/-nocb"),
    *ignored("Attention is always fused.", toggles="-fa/--flash-attn"),
    *ignored("Steps are sized by time, up to `--max-num-batched-tokens`.", values="-b/--batch-size"),
    *ignored("A reranker is detected from the model.", switches="--rerank/--reranking"),
    *ignored(
        _ONE_DEVICE,
        switches="-cmoe/--cpu-moe --kv-offload/-kvo/-nkvo --mmproj-offload --op-offload",
        values="-ncmoe/--n-cpu-moe -ot/--override-tensor -mg/--main-gpu",
    ),
    *ignored(
        "To use several GPUs, give `--tensor-parallel-size` or `--pipeline-parallel-size`.",
        values="-sm/--split-mode -ts/--tensor-split",
    ),
    *ignored(
        "Memory is always planned to fit. `--max-memory-bytes` sets a ceiling.",
        toggles="-fit/--fit",
        values="-fitt/--fit-target -fitc/--fit-ctx",
    ),
    *ignored(
        "Weights are always packed once, mapped and warmed up.",
        switches="--mmap --mlock --warmup --repack/-nr --no-host --check-tensors",
        values="-lm/--load-mode",
    ),
    *ignored(
        "`--threads` serves prefill and decode, and `--cpu-threads-bind` pins them.",
        values="-tb/--threads-batch --threads-http --numa -C/--cpu-mask -Cr/--cpu-range --cpu-strict --prio --poll",
    ),
    *ignored(
        "There are no slots, and any request reuses any cached prefix. `--kv-disk-path` keeps prefixes on disk.",
        switches="--slots --swa-full -no-kvu",
        values="--cache-reuse -cram/--cache-ram --slot-save-path -sps/--slot-prompt-similarity "
        "-ctxcp/--ctx-checkpoints/--swa-checkpoints -cms/--checkpoint-min-step -dt/--defrag-thold --keep",
    ),
    *ignored("The context never shifts. A reply stops at its end.", switches="--no-context-shift"),
    *ignored(
        "`/metrics`, `/server_info` and the chat page are always served.", switches="--metrics --props --ui/--webui"
    ),
    *ignored(
        "The log goes to standard error, in one form.",
        switches="-v/--verbose/--log-verbose --log-disable --log-prefix --log-timestamps --perf",
        toggles="--log-colors",
        values="-lv/--verbosity/--log-verbosity --log-file",
    ),
    only("--repeat-last-n", "-1", "Penalties count the whole history."),
    only("--typical --typical-p", "1", _NO_SAMPLER),
    only("--top-nsigma --top-n-sigma", "-1", _NO_SAMPLER),
    only("--mirostat", "0", _NO_SAMPLER),
    only("--dry-multiplier", "0", _NO_SAMPLER),
    only("--xtc-probability", "0", _NO_SAMPLER),
    only("--dynatemp-range", "0", _NO_SAMPLER),
    *refused(
        "Samplers have one order: temperature, then the filters.", values="--samplers --sampler-seq/--sampling-seq"
    ),
    *refused(
        "Send it in each request.",
        switches="--ignore-eos -sp/--special",
        values="--grammar --grammar-file -j/--json-schema -jf/--json-schema-file -l/--logit-bias --reverse-prompt/-r",
    ),
    *refused("A reply stops at the end of the context.", switches="--context-shift"),
    *refused(
        "Change the model's config with `--hf-overrides`.",
        values="--rope-scale --rope-freq-base --rope-freq-scale --yarn-orig-ctx --override-kv",
    ),
    *refused("Pooling follows the model's own files.", values="--pooling"),
    *refused(
        "Adapters are not served. Merge the adapter into the model.",
        values="--lora --lora-scaled --control-vector --control-vector-scaled",
    ),
    *refused("Download the file, and give its path.", values="-mu/--model-url -dr/--docker-repo -mmu/--mmproj-url"),
    *refused(
        "A server has one model. Put several behind `tokenmill gateway`.",
        values="--models-dir --models-preset --models-max",
    ),
    *refused("To span machines, use `--distributed-executor-backend ray`.", values="--rpc"),
    *refused("Put a reverse proxy in front for this.", values="--api-prefix --path"),
]
