"""Devices and their number formats."""
