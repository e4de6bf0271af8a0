"""The command line, the manual, the install and the layers."""
