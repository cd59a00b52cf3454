"""Starts the two Flower apps, in one process or across machines. Internal."""
