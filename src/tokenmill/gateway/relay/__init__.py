"""Carries one request to a backend, and its reply back."""
