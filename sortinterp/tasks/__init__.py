"""The tasks: permutations, the adjacent-swap environment and supervised batches."""
