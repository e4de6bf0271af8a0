"""Get early what a kernel addresses by pointers: tiles through the copy engine, and scalars a step ahead."""
