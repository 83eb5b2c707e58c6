"""Matching of audio paths by their longest unique suffix of whole components."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from rf_prompt_peft.audio.discovery import AUDIO_SUFFIXES

NO_MATCH, AMBIGUOUS = -1, -2
_MAX_DEPTH = 64


def match_paths(paths: Sequence[str], key_paths: Sequence[str]) -> np.ndarray:
    """Return the index in `key_paths` that shares the longest suffix with each path, or `NO_MATCH` or `AMBIGUOUS`.

    Audio extensions only break ties, because audio is often converted after its key is written.
    """
    paths, key_paths = ([_normalize_path(path) for path in column] for column in (paths, key_paths))
    indices = _match_suffixes(list(map(_remove_extension, paths)), list(map(_remove_extension, key_paths)))
    if len(ties := np.flatnonzero(indices == AMBIGUOUS)):
        tie_indices = _match_suffixes([paths[index] for index in ties], key_paths)
        indices[ties] = np.where(tie_indices == NO_MATCH, AMBIGUOUS, tie_indices)
    return indices


def _normalize_path(path: str) -> str:
    return unicodedata.normalize("NFC", path).replace("\\", "/").removeprefix("./")


def _remove_extension(path: str) -> str:
    stem, dot, extension = path.rpartition(".")
    return stem if dot + extension.lower() in AUDIO_SUFFIXES else path


def _match_suffixes(paths: Sequence[str], key_paths: Sequence[str]) -> np.ndarray:
    """Compare one more component per pass, and only for the rows that are still ambiguous."""
    indices = np.full(len(paths), NO_MATCH)
    pending: Sequence[int] = range(len(paths))
    candidates: Sequence[int] = range(len(key_paths))
    for depth in range(1, _MAX_DEPTH + 1):
        key_suffixes = {index: _get_suffix(key_paths[index], depth) for index in candidates}
        suffix_counts = Counter(key_suffixes.values())
        index_by_suffix = {suffix: index for index, suffix in key_suffixes.items()}
        candidates = [index for index, suffix in key_suffixes.items() if suffix_counts[suffix] > 1]
        # Among equally long matches, a key path that matches in full takes precedence.
        full_matches: dict[str, int] = {}
        for index in candidates:
            if (suffix := key_suffixes[index]) == key_paths[index]:
                full_matches[suffix] = AMBIGUOUS if suffix in full_matches else index
        unresolved = []
        for index in pending:
            suffix = _get_suffix(paths[index], depth)
            if suffix_counts[suffix] == 1:
                indices[index] = index_by_suffix[suffix]
            elif suffix_counts[suffix]:
                indices[index] = full_matches.get(suffix, AMBIGUOUS)
                if suffix != paths[index]:
                    unresolved.append(index)
        if not (pending := unresolved):
            break
    return indices


def _get_suffix(path: str, depth: int) -> str:
    return "/".join(path.rsplit("/", depth)[-depth:])
