"""Finds and reads a model: JSON and safetensors only, so nothing in a checkpoint is ever executed."""
