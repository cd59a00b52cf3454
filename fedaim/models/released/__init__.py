"""Parts that only the models of releases 0.1 and 0.2 have. None is trained: they keep those models' outputs."""
