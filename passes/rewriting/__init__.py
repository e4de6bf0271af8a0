"""Ways to rewrite the IR that several stages share."""
