"""The modules that map encoder features to the logits of real and fake."""
