"""Probes: everything that measures one model."""
