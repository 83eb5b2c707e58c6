"""The HTTP service behind `rf-prompt serve`. It needs the `serve` extra."""
