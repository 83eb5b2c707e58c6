"""Building the five protocols from the raw corpora, the authors' manifests or a custom pool."""

from rf_prompt_peft.data.preparing.sources import prepare_from_corpora, prepare_from_manifests, prepare_from_pool

__all__ = ["prepare_from_corpora", "prepare_from_manifests", "prepare_from_pool"]
