"""The tolerant reader and the spreadsheet-safe writer of manifests, keys and score files."""
