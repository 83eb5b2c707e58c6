"""Conversion between adapters and other model formats."""
