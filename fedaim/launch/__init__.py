"""Starts runs and comparisons, in one process or across machines."""
