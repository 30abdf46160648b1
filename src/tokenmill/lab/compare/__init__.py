"""Two runs side by side: what changed, by how much, and whether the second will do."""
