"""Cut a program into roles that run side by side, with channels between them."""
