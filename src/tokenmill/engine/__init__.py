"""Runs requests: text and its rules at the front, the step loop behind, and plain data between them."""
