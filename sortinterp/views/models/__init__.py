"""Views of one model, and of what the probes find in it."""
