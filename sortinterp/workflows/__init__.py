"""Workflows: whole jobs that join training, probes, studies and views."""
