"""Mamba-ND (Li, Singh and Grover, ECCV 2024): 1-D Mamba blocks that take turns over a grid's axes."""
