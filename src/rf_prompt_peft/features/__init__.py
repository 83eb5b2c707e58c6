"""The outputs of a model's frozen part for each clip, computed once and cached on disk."""
