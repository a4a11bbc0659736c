"""The tasks: permutations, the adjacent-swap environment and supervised batches."""

MAX_EPISODE_STEPS = 1000  # here, so that registering the environments imports no task
