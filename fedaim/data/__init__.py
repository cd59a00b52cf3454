"""Readers, splits, the feature cache and the demo scenes. Internal."""
