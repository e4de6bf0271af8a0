"""Give tiles and channels their registers, memory and barriers."""
