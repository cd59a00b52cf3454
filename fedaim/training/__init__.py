"""Trains one local model and chooses its final weights."""
