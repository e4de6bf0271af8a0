"""Order the matmuls and the vector work of a loop, so that they overlap."""
