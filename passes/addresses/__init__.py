"""Give the copy engine the tiles that a kernel addresses by pointers."""
