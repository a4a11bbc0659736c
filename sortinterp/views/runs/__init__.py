"""Views of training: one run over time, and many runs against their settings."""
