"""The frozen speech encoder: the supported families, their loading, and their forward pass with prompts."""
