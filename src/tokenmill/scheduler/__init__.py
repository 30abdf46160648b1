"""Decides what each step computes. Integers only: no tensors, no I/O and no clock."""
