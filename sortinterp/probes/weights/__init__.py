"""Probes of the weights: QK and OV tables, pruning, quantisation and low rank."""
