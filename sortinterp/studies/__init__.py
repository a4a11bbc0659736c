"""Studies: sweeps over many models, and their statistics."""
