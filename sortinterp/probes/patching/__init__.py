"""Probes that replace activations: sites, interventions, pairs of inputs, patching and ablation."""
