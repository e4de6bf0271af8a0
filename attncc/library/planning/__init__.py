"""Check a call, and choose its kernels, tiles and grids."""
