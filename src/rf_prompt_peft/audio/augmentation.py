"""Seeded degraded copies of windows."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version

import numpy as np
import xxhash

from rf_prompt_peft.errors import InvalidArgumentError
from rf_prompt_peft.utils.user_code import CodeReference

Transform = Callable[[np.ndarray, np.random.Generator], np.ndarray]

DEFAULT_TRANSFORMS = ("telephone", "opus", "mp3", "aac", "noise", "reverb")
# Increment this whenever a code change alters a built-in transform.
_TRANSFORMS_VERSION = 1


@dataclass(frozen=True)
class Augmentation:
    """Each copy of a window gets one transform. A window's copies use all transforms before repeating one.

    A copy depends only on the window, its index and these fields, and not on the task's position or the process.
    """

    copy_count: int = 0
    # A copy's weight in the fit, relative to its original's.
    copy_weight: float = 1.0
    transforms: tuple[str, ...] = DEFAULT_TRANSFORMS
    seed: int = 0

    def describe_settings(self) -> dict[str, object] | None:
        """Return what a run records, or `None` without copies. Raise if a transform cannot be loaded."""
        if not self.copy_count:
            return None
        return {"copies": self.copy_count, "weight": self.copy_weight, "transforms": self._describe_transforms()}

    def _describe_transforms(self) -> list[str]:
        return [_load_transform(name)[1] for name in self.transforms]

    def compute_digest(self) -> str:
        """Hash all that a copy's samples depend on, except its window and its index."""
        versions = [_TRANSFORMS_VERSION, *map(version, ("av", "numpy", "scipy", "soxr"))]
        return xxhash.xxh3_64_hexdigest(repr([self._describe_transforms(), self.seed, versions]).encode())

    def degrade_samples(self, samples: np.ndarray, window_digest: str, copy_index: int) -> np.ndarray:
        """Return the copy with the 1-based `copy_index` of a window's unstandardized samples."""
        entropy = [self.seed, int(window_digest, 16)]
        name = np.random.default_rng(entropy).permutation(self.transforms)[(copy_index - 1) % len(self.transforms)]
        copy = np.asarray(_load_transform(str(name))[0](samples.copy(), np.random.default_rng([*entropy, copy_index])))
        if copy.ndim != 1 or not copy.size or copy.dtype.kind != "f" or not np.isfinite(copy).all():
            raise InvalidArgumentError(f"The transform {name} must return a one-dimensional array of finite floats.")
        return copy


@functools.cache
def _load_transform(name: str) -> tuple[Transform, str]:
    # Imported here because SciPy's signal module takes a second to load.
    from rf_prompt_peft.audio.degradations import DEGRADATIONS

    if name in DEGRADATIONS:
        return DEGRADATIONS[name], name
    reference = CodeReference.parse(name, "transform", DEGRADATIONS)
    if not callable(transform := reference.load()):
        raise InvalidArgumentError(f"{reference.path} has no function {reference.name}. Check the name.")
    return transform, f"{reference}@{reference.compute_digest()}"
