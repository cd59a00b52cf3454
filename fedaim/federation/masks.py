"""The masks of secure aggregation, expanded from the whole of a seed.

Flower's own expansion folds each seed into 32 bits, few enough for a server to try them all.
"""

import math

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

# Each site's numbers are cut to +-CLIPPING_RANGE, rounded to LEVELS steps, and summed modulo MODULUS.
CLIPPING_RANGE, LEVELS, MODULUS = 1.0, 2**22, 2**32


def expand_mask(seed: bytes, modulus: int, shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
    """Uniform integers below the modulus, an array for each shape: ChaCha20's stream under a key from HKDF."""
    if modulus != MODULUS:
        raise ValueError(f"Masks are taken modulo {MODULUS}.")
    key = HKDF(hashes.SHA256(), 32, salt=None, info=b"fedaim mask").derive(seed)
    # A seed serves one round, so the nonce can be fixed.
    stream = Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None).encryptor()
    words = (np.frombuffer(stream.update(bytes(4 * math.prod(shape))), "<u4") for shape in shapes)
    return [some.astype(np.int64).reshape(shape) for some, shape in zip(words, shapes, strict=True)]
