"""Finds, checks and decodes images. Internal."""
