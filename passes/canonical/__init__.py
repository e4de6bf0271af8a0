"""Bring a kernel into the one form that later passes know."""
