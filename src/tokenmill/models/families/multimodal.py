"""Models with a vision tower, which keep their language model's config in text_config."""

from dataclasses import dataclass

from tokenmill.json_config import Config

_DEFAULT_DEEPSTACK_INDEXES = [8, 16, 24]


@dataclass(frozen=True)
class Multimodal:
    text_model_type: str
    """What transformers assumes if text_config does not say. The engine runs no other."""
    is_served: bool = False
    ties_in_outer_config: bool = False
    """Whether transformers reads tie_word_embeddings only beside text_config."""
    has_deepstack: bool = False
    """Whether some of the tower's layers each feed one of the language model's."""

    def text_config(self, config: Config) -> Config:
        text = config.section("text_config").over({"model_type": self.text_model_type})
        if self.has_deepstack:
            tower = config.section("vision_config").over({"deepstack_visual_indexes": _DEFAULT_DEEPSTACK_INDEXES})
            text = text.under({"num_deepstack_layers": len(tower.items("deepstack_visual_indexes"))})
        tied = config.flag("tie_word_embeddings")
        if self.ties_in_outer_config:
            return text.under({"tie_word_embeddings": tied})
        if tied:
            return text.over({"tie_word_embeddings": True})
        return text


MULTIMODAL = {
    "gemma3": Multimodal("gemma3_text", is_served=True),
    "gemma4": Multimodal("gemma4_text", is_served=True),
    "gemma4_unified": Multimodal("gemma4_unified_text", is_served=True),
    "idefics3": Multimodal("llama", is_served=True, ties_in_outer_config=True),
    "llava": Multimodal("llama"),
    "mistral3": Multimodal("mistral"),
    "qwen3_5": Multimodal("qwen3_5_text", is_served=True, ties_in_outer_config=True),
    "qwen3_5_moe": Multimodal("qwen3_5_moe_text", is_served=True, ties_in_outer_config=True),
    "qwen3_vl": Multimodal("qwen3_vl_text", is_served=True, ties_in_outer_config=True, has_deepstack=True),
    "qwen3_vl_moe": Multimodal("qwen3_vl_moe_text", is_served=True, ties_in_outer_config=True, has_deepstack=True),
    "smolvlm": Multimodal("llama", is_served=True, ties_in_outer_config=True),
}


def num_vision_parameters(config: Config) -> int:
    """An estimate, as a plain transformer."""
    tower = config.section("vision_config")
    if "hidden_size" not in tower:
        return 0
    hidden_size = tower.count("hidden_size")
    intermediate_size = tower.count("intermediate_size", 4 * hidden_size)
    num_layers = tower.count(tower.either("num_hidden_layers", "depth"), 12)
    return num_layers * hidden_size * (4 * hidden_size + 2 * intermediate_size)
