"""The gradients of `attncc.attention`."""
