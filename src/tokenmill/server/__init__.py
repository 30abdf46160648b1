"""HTTP for one engine."""
