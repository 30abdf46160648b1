"""SmolLM3 is Llama with no rotation in some layers."""

from functools import cached_property

from tokenmill.models.families.base import FULL_ATTENTION, SLIDING_ATTENTION
from tokenmill.models.families.gguf import GgufFormat
from tokenmill.models.families.llama import Llama
from tokenmill.models.rope import NO_ROPE, Rope


class SmolLm3(Llama):
    model_type = "smollm3"
    config_keys = {"no_rope_layer_interval", "no_rope_layers"}
    defaults = {"num_key_value_heads": 4, "tie_word_embeddings": True, "rope_theta": 2e6}
    reads_layer_types = True
    gguf = GgufFormat(
        architecture="smollm3",
        keys={"attention.rope_pattern": None},
        complete_config=lambda contents: {"no_rope_layers": contents.metadata.items("attention.rope_pattern")},
        interleaves_rope=True,
        ignores_merges=True,
    )

    def default_layer_type(self, index: int) -> str:
        if self.config.flag("use_sliding_window") and not self._uses_rope[index]:
            return SLIDING_ATTENTION
        return FULL_ATTENTION

    def rope(self, index: int) -> Rope:
        if self._uses_rope[index]:
            return super().rope(index)
        return NO_ROPE

    @cached_property
    def _uses_rope(self) -> list[bool]:
        interval = self.config.count("no_rope_layer_interval", 4)
        # Despite its name, the list has a 1 where a layer does rotate.
        listed = self.config.items("no_rope_layers")
        if not listed:
            return [(index + 1) % interval != 0 for index in range(self.num_layers)]
        if len(listed) < self.num_layers:
            raise self.config.fault("no_rope_layers", f"should have an entry for each of {self.num_layers} layers")
        return [bool(entry) for entry in listed]
