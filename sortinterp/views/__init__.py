"""Views: tables and activations in, figures and pages out."""
