"""Scorers, comparison statistics and reports. Internal."""
