"""One loop for every stage: the step, state and checkpoints, and the run's records and checks."""
