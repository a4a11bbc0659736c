"""Probes of an agent's choices: accuracy, the two observations, causal tests and failures."""
