"""Readers of datasets that have no manifests.

Each returns one row per clip with at least `utt_id`, an absolute `path`, `label` and `split`.
"""
