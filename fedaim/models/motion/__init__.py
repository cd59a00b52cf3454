"""The decoder `motion`: it learns from the pixels of clips, and attends to their moments."""
