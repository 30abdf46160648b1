"""Measurements of models and servers."""
