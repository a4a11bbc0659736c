"""Supervised training of sorters."""
