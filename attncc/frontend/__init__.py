"""From a Python function to the `tile` dialect, by way of Triton's front end."""
