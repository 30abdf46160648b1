"""Decides what each step computes. Plain numbers only: no tensors, and no I/O or clock of its own."""
