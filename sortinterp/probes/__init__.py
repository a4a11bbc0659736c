"""Measurements of one model. This folder holds what all probes share, and the scores that serve every kind of model."""
