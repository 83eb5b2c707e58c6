"""Device-specific implementations of the frozen backbone's modules."""
