"""Triton kernels, behind the same functions as `plain`. None waits for the device, so all can be captured."""

from tokenmill.backends.torch.fused.attention import attend, tile_tokens
from tokenmill.backends.torch.fused.matmul import experts, linear
from tokenmill.backends.torch.fused.rows import activate, add_norm, rope_and_store
from tokenmill.backends.torch.fused.sampling import draw

__all__ = ["activate", "add_norm", "attend", "draw", "experts", "linear", "rope_and_store", "tile_tokens"]
