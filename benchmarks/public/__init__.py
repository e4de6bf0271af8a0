"""Public attention kernels: how to import each project from a checkout, and the inputs to call its launchers on."""
