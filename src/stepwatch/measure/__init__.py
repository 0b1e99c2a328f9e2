"""Clocks, devices, memory, and counting samples and FLOPs."""
