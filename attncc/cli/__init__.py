"""The `attncc` and `attncc-opt` commands."""
