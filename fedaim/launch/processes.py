"""Tells a site's first process from those that only help it. Importing this does not load torch."""

import os
from contextlib import AbstractContextManager, nullcontext


def site_or_helper() -> AbstractContextManager[bool]:
    """Gives True, except in the further processes that torchrun or Accelerate started."""
    if "LOCAL_RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        return nullcontext(True)
    from fedaim.training.data_parallel import assembled

    return assembled()
