"""Every known family, and the two ways to read a config: for the engine, and for its size alone."""

from dataclasses import replace

from tokenmill.json_config import Config
from tokenmill.models.families import (
    deepseek,
    gemma,
    gemma4,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral,
    nemotron_h,
    olmo2,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_vl,
    smollm3,
)
from tokenmill.models.families.base import Family, check_shared_keys
from tokenmill.models.families.gguf import GgufFormat
from tokenmill.models.families.keys import check_known_keys
from tokenmill.models.families.multimodal import MULTIMODAL, num_vision_parameters
from tokenmill.models.spec import ModelSpec
from tokenmill.settings.values import did_you_mean

FAMILIES: dict[str, type[Family]] = {
    family.model_type: family
    for family in (
        deepseek.DeepseekV2,
        deepseek.DeepseekV3,
        deepseek.Glm4Moe,
        deepseek.KimiK2,
        gemma.Gemma2,
        gemma.Gemma3,
        gemma4.Gemma4,
        gemma4.Gemma4Unified,
        gpt_oss.GptOss,
        granite.Granite,
        granite.GraniteMoe,
        lfm2.Lfm2,
        llama.Llama,
        mistral.Mistral,
        mistral.Mixtral,
        nemotron_h.NemotronH,
        olmo2.Olmo2,
        phi3.Phi3,
        qwen2.Qwen2,
        qwen2.Qwen2Moe,
        qwen3.Qwen3,
        qwen3.Qwen3Moe,
        qwen3_5.Qwen3Next,
        qwen3_5.Qwen35,
        qwen3_5.Qwen35Moe,
        qwen3_vl.Qwen3Vl,
        qwen3_vl.Qwen3VlMoe,
        smollm3.SmolLm3,
    )
}


def _served_model_types() -> list[str]:
    model_types = {name for name, family in FAMILIES.items() if family.is_served}
    for name, multimodal in MULTIMODAL.items():
        if multimodal.is_served:
            model_types.update((name, multimodal.text_model_type))
    return sorted(model_types)


def _gguf_architectures() -> dict[str, tuple[str, GgufFormat]]:
    architectures = {}
    for model_type, family in FAMILIES.items():
        if family.gguf and "gguf" in vars(family):
            architectures[family.gguf.architecture] = (model_type, family.gguf)
    return architectures


SERVED_MODEL_TYPES = _served_model_types()
GGUF_ARCHITECTURES = _gguf_architectures()
_FAMILY_KEYS = {key for family in FAMILIES.values() for key in (*family.config_keys, *family.unused_config_keys)}


def read_spec(config: Config) -> ModelSpec:
    """Refuses, by its name, any family, layer type or key that the engine would not compute as transformers does."""
    model_type = config.text("model_type")
    if model_type not in SERVED_MODEL_TYPES:
        raise config.unsupported("model_type", f"is {model_type!r}; supported: {', '.join(SERVED_MODEL_TYPES)}")
    _check_class_names(config, model_type)

    text_config = _text_config(config)
    if text_config is not config:
        # A model with a vision tower may have these beside its text_config, as well as in it.
        check_shared_keys(config, causal=True)
    if model_type in MULTIMODAL:
        _check_text_model_type(text_config, MULTIMODAL[model_type].text_model_type)
    family = _family_of(text_config)(text_config)
    family.check()
    spec = family.spec()
    # Last, since the other refusals say more.
    check_known_keys(config, _FAMILY_KEYS)
    check_known_keys(text_config, _FAMILY_KEYS)
    return spec


def read_spec_for_sizing(config: Config) -> ModelSpec:
    """For any known family, however the engine would answer. It is not fit to run, since RoPE is not read.

    Its `max_model_len` is the config's max_position_embeddings, or 0 if there is none.
    """
    text_config = _text_config(config)
    family = _family_of(text_config)(text_config, sizing_only=True)
    return replace(family.spec(), num_vision_parameters=num_vision_parameters(config))


def tensor_names_of(config: Config) -> dict[str, str]:
    """Empty for a model that is not a known decoder."""
    if "model_type" not in config:
        return {}
    model_type = _text_config(config).text("model_type")
    return FAMILIES.get(model_type.removesuffix("_text"), Family).tensor_names


def _text_config(config: Config) -> Config:
    model_type = config.text("model_type")
    is_text_only = model_type in FAMILIES and "text_config" not in config
    if model_type not in MULTIMODAL or is_text_only:
        return config
    return MULTIMODAL[model_type].text_config(config)


def _family_of(text_config: Config) -> type[Family]:
    model_type = text_config.text("model_type")
    family = FAMILIES.get(model_type.removesuffix("_text"))
    if family is None:
        known = f"{did_you_mean(model_type, FAMILIES)} The known ones are {', '.join(sorted(FAMILIES))}"
        raise text_config.fault("model_type", f"is {model_type!r}, an architecture whose size is not known.{known}")
    return family


def _check_class_names(config: Config, model_type: str) -> None:
    """Another class means another head, or remote code that changes the model."""
    stem = model_type.removesuffix("_text").replace("_", "")
    for name in config.items("architectures"):
        if str(name).lower().replace("_", "") not in (f"{stem}forcausallm", f"{stem}forconditionalgeneration"):
            reason = f"names {name}; only the standard causal {model_type} is supported"
            raise config.unsupported("architectures", reason)


def _check_text_model_type(text_config: Config, expected: str) -> None:
    model_type = text_config.text("model_type")
    if model_type.removesuffix("_text") != expected.removesuffix("_text"):
        raise text_config.unsupported("model_type", f"is {model_type!r}; supported: {expected}")
