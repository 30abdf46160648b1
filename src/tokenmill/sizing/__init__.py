"""Shapes and memory arithmetic. No tensors."""
