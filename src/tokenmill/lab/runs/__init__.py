"""The record of a run, and the figures that follow from it."""
