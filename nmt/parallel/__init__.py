"""Devices, the processes that drive them, and what those tell each other."""
