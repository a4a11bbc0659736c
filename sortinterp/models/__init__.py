"""Models and what they share: architectures, adapters, folding and the file format."""
