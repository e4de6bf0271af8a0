"""What 8-bit matmuls need."""
