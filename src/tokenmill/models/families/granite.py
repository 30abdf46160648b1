"""Granite is Llama with four multipliers."""

from dataclasses import replace
from typing import Any

from tokenmill.models.families.gguf import EXPERT_KEYS, GgufContents, GgufFormat
from tokenmill.models.families.llama import Llama
from tokenmill.models.spec import AttentionSpec, FeedForwardSpec, ModelSpec

_GGUF_KEYS = {
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "attention.scale": "attention_multiplier",
    "logit_scale": "logits_scaling",
}


def _from_gguf(contents: GgufContents) -> dict[str, Any]:
    """Where the file has no scale, llama.cpp uses the usual one, and transformers would use 1."""
    config = contents.config
    return {"attention_multiplier": config["attention_multiplier"] or config["head_dim"] ** -0.5}


class Granite(Llama):
    model_type = "granite"
    config_keys = {"attention_multiplier", "embedding_multiplier", "logits_scaling", "residual_multiplier"}
    gguf = GgufFormat(architecture="granite", keys=_GGUF_KEYS, complete_config=_from_gguf, interleaves_rope=True)

    def spec(self) -> ModelSpec:
        return replace(
            super().spec(),
            embedding_scale=self.config.number("embedding_multiplier", 1),
            residual_scale=self.config.number("residual_multiplier", 1),
            logit_scale=1 / self.config.number("logits_scaling", 1),
        )

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), scale=self.config.number("attention_multiplier", 1))


class GraniteMoe(Granite):
    model_type = "granitemoe"
    gguf = GgufFormat(
        architecture="granitemoe",
        keys=_GGUF_KEYS | EXPERT_KEYS,
        complete_config=_from_gguf,
        interleaves_rope=True,
    )

    def feed_forward(self, index: int) -> FeedForwardSpec:
        return self.moe(replace(self.mlp(), bias=False))
