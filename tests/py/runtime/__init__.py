"""The driver, launches and bundles."""
