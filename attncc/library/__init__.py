"""`attncc.attention` and its relatives: a few tile-level kernels, and what it takes to call them from a model."""
