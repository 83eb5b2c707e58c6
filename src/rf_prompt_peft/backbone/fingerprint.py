"""Digests that distinguish backbones, including those of the same shape."""

from collections.abc import Iterable

import numpy as np
import xxhash
from torch import nn

_DIGEST_ROW_COUNT = 16


def compute_sign_digest(module: nn.Module) -> str:
    """Hash the signs in the first rows of each linear layer's weight.

    A cast to half precision preserves the signs, and fine-tuning changes them. The digest is independent of module
    names and order, so a renaming in transformers does not change it.
    """
    signs = (child.weight[:_DIGEST_ROW_COUNT].signbit() for child in module.modules() if isinstance(child, nn.Linear))
    return combine_digests(sorted(xxhash.xxh3_64_hexdigest(np.packbits(s.cpu().numpy()).tobytes()) for s in signs))


def combine_digests(digests: Iterable[str]) -> str:
    return xxhash.xxh3_64_hexdigest("".join(digests).encode())
