"""Checks what an endpoint says, not how fast."""
