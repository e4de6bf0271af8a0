"""Skip the tiles that a mask empties, and drop it from those that it leaves whole."""
