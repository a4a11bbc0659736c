"""Probes that read activations and change none: capture, the logit lens, linear probes, entropy and sparsity."""
