"""Checks the server's weights before any of them is used."""

import numpy as np

from fedaim.federation.protocol import BAD_WEIGHTS, DISAGREES, Refusal, Shapes
from fedaim.storage.checkpoints import Arrays

MAX_WEIGHT = 1e6  # trained weights are about 1; a product of a few larger ones overflows float32


def check_weights(weights: Arrays, shapes: Shapes) -> None:
    if {name: array.shape for name, array in weights.items()} != shapes:
        raise Refusal(DISAGREES, "The server's weights do not fit the agreed model.")
    for name, array in weights.items():
        # Written so that NaN fails it.
        if array.dtype != np.float32 or not np.abs(array).max(initial=0) <= MAX_WEIGHT:
            raise Refusal(
                BAD_WEIGHTS,
                f"The server sent values for {name} that are not finite float32 numbers, or are absurdly large. "
                "Nothing was trained or sent. Tell whoever runs the server.",
            )
