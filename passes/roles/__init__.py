"""Cut a program into roles that run side by side, joined by channels."""
