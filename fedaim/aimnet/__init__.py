"""The shared image encoder and the extractors that feed it."""
