"""Talks to any OpenAI- or Anthropic-compatible endpoint, and times what it says."""
