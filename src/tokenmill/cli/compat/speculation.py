"""Other engines' flags for speculative decoding. It never changes a reply, so what cannot be followed gets a notice."""

from typing import Any

from tokenmill.cli.compat.flag import Flag, Translation, as_int, as_object, honoured, ignored

_MAX_DRAFT_TOKENS = 24
_LOOKUPS = {"ngram": "ngram", "ngram_gpu": "ngram", "[ngram]": "ngram", "suffix": "suffix"}
_WITH_MODEL = ("draft_model", "eagle3", "dflash")
_MEASURED = "The engine measures each source, and chooses the draft length itself."


def _is_mtp(method: str) -> bool:
    return method == "mtp" or method.endswith("_mtp")


def _set_own_head(translation: Translation) -> None:
    sizes = (translation.given.get(flag, 1) for flag in ("--tensor-parallel-size", "--pipeline-parallel-size"))
    if all(str(size) == "1" for size in sizes):
        translation.set("speculate", "mtp")
    else:
        translation.set("speculate", "auto")
        translation.note("--speculate auto is used, since only the cpu backend runs an MTP head on several ranks.")


def _set_source(method: str, model: str | None, translation: Translation) -> None:
    lookup = _LOOKUPS.get(method or model or "")
    if lookup:
        translation.set("speculate", lookup)
    # For MTP, vLLM lets the model name itself.
    elif _is_mtp(method) and model in (None, translation.given.get("--model")):
        _set_own_head(translation)
    elif model and (not method or method in _WITH_MODEL or _is_mtp(method)):
        translation.set("speculate", model)
    elif not method or method in _WITH_MODEL:
        raise ValueError(f"{method or 'it'} needs a draft model.")
    else:
        translation.set("speculate", "auto")
        translation.note(f"there is no {method} method here, so --speculate auto is used. Replies are the same.")


def _set_length(value: object, translation: Translation) -> None:
    translation.set("max_draft_tokens", min(as_int(value), _MAX_DRAFT_TOKENS))


@honoured(
    "--speculative-config -sc",
    "json",
    "The methods `ngram`, `suffix` and `mtp` are those values of `--speculate`. For `draft_model`, `eagle3`, `dflash` "
    "and Gemma 4's assistant, `model` is its value. Any other method means `auto`, as does `mtp` on several ranks. "
    "`num_speculative_tokens` is `--max-draft-tokens`, an upper bound. Other keys are ignored.",
)
def _speculative_config(value: Any, translation: Translation) -> None:
    config = {key.replace("-", "_"): each for key, each in as_object(value).items() if each is not None}
    acceptance = config.pop("rejection_sample_method", "standard")
    if acceptance not in ("standard", "block"):
        raise ValueError(f"rejection_sample_method {acceptance} is not supported. Drafts never change a reply here.")
    model = config.pop("model", None)
    _set_source(str(config.pop("method", "")), None if model is None else str(model), translation)
    if "num_speculative_tokens" in config:
        _set_length(config.pop("num_speculative_tokens"), translation)
    if config:
        translation.note(f"{', '.join(config)} ignored. {_MEASURED}")


@honoured("--spec-method", "value", "As `method` above")
def _spec_method(value: Any, translation: Translation) -> None:
    _set_source(str(value), translation.given.get("--spec-model"), translation)


@honoured("--spec-model", "value", "As `model` above")
def _spec_model(value: Any, translation: Translation) -> None:
    if "--spec-method" not in translation.given:
        _set_source("", str(value), translation)


@honoured("--spec-type", "value", "`--speculate`: `none` is `off`, `draft-mtp` is `mtp`, and n-gram types are `ngram`")
def _spec_type(value: Any, translation: Translation) -> None:
    types = str(value).split(",")
    if "--spec-draft-model" in translation.given and types != ["none"]:
        translation.ignore("The kind of draft model is detected.")
    elif types == ["none"]:
        translation.set("speculate", "off")
    elif "draft-mtp" in types:
        _set_own_head(translation)
    elif all(each.startswith("ngram") for each in types):
        translation.set("speculate", "ngram")
    else:
        raise ValueError(f"{value} needs a draft model, which -md gives.")


@honoured("--spec-draft-model -md --model-draft --spec-draft-hf -hfd -hfrd --hf-repo-draft", "value", "`--speculate`")
def _draft_model(value: Any, translation: Translation) -> None:
    if translation.given.get("--spec-type") != "none":
        translation.set("speculate", value)


_LENGTH = "`--max-draft-tokens`, an upper bound"

VLLM_SPECULATION: list[Flag] = [
    _speculative_config,
    _spec_method,
    _spec_model,
    honoured("--spec-tokens", "value", _LENGTH)(_set_length),
]
LLAMA_SPECULATION: list[Flag] = [
    _draft_model,
    _spec_type,
    honoured("--spec-draft-n-max --draft --draft-n --draft-max", "value", _LENGTH)(_set_length),
    *ignored(
        _MEASURED,
        switches="--spec-default",
        values="--spec-draft-n-min/--draft-min/--draft-n-min --spec-draft-p-min/--draft-p-min "
        "--spec-ngram-mod-n-min --spec-ngram-mod-n-max --spec-ngram-mod-n-match",
    ),
    *ignored(
        "A draft model runs as the model does.",
        values="-ngld/--spec-draft-ngl/--gpu-layers-draft/--n-gpu-layers-draft -td/--threads-draft "
        "-ctkd/--cache-type-k-draft -ctvd/--cache-type-v-draft -devd/--device-draft -cd/--ctx-size-draft",
    ),
]
