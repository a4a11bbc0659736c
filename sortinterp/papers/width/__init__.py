"""The study of *Higher Embedding Dimension Creates a Stronger World Model for a Simple Sorting Task*."""
