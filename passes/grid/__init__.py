"""Decide which programs a CTA runs."""
