"""The class indices of labels and logits."""

REAL, FAKE = 0, 1
CLASS_NAMES = ("real", "fake")
