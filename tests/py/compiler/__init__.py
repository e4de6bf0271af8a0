"""The passes and the simulator."""
