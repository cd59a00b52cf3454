"""Public vectors for texts and subwords, so that a decoder needs no weight that belongs to a word."""
