"""From a decorated function to a compiled kernel: specialise, lower, assemble, cache and tune."""
