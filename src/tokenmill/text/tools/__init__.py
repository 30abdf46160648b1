"""Tool definitions, and the formats in which models call them."""
