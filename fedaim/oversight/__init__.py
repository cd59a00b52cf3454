"""Looks at a run from outside it: its status, its curves and what left each site. It changes nothing of the run."""
