"""Captioning decoders and their training task."""
