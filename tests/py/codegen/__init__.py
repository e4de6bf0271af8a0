"""What the back end makes of the IR."""
