"""Attention on a sequence that is shared out between processes."""
