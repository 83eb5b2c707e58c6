"""Helpers that depend on no feature package."""
