"""Reads and writes images, audio and video, within limits. Needs the `media` or the `speech` extra."""
