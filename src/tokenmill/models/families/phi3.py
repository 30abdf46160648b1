"""Phi-3 and Phi-4: fused matrices, and LongRoPE on all or part of a head."""

from tokenmill.json_config import Config
from tokenmill.models.families.gguf import WINDOW_KEYS, GgufFormat
from tokenmill.models.families.mistral import Mistral
from tokenmill.models.rope import rope_key


class Phi3(Mistral):
    model_type = "phi3"
    unused_config_keys = {"full_attn_mod", "interpolate_factor", "lm_head_bias"}
    defaults = {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}
    reads_layer_types = False
    allows_partial_rope = True
    gguf = GgufFormat(
        architecture="phi3",
        keys=WINDOW_KEYS | {"rope.dimension_count": None},
        tensor_names={"mlp.gate_up_proj": "ffn_up"},
        strips_after_special_tokens=True,
    )

    def rope_config(self) -> Config:
        key = rope_key(self.config)
        rope = self.config.section(key)
        # Early checkpoints call LongRoPE by another method's name.
        if "long_factor" in rope and rope.text("rope_type", rope.text("type", "")) == "yarn":
            return self.config.under({key: rope.values | {"rope_type": "longrope"}})
        return self.config
