"""Answering decoders and their training task."""
