"""Tokenmill's version. It is not read from the package's metadata, which a source tree that is not installed lacks."""

__version__ = "0.2.0.dev0"

RANDOM_WEIGHTS = "random_weights"
"""Follows the version, as the last word of a reply's `system_fingerprint`, under --load-format dummy."""
