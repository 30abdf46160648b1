"""The operations that models are written against, and their implementations."""
