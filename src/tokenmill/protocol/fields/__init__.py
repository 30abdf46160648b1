"""The table of request fields: what becomes of each one, on every route. It drives the parsers and the docs."""
