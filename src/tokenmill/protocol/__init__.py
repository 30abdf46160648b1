"""Wire formats, each a translation to one request type and from one stream of deltas."""
