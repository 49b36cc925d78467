"""One loop for every stage: the step, averages and checkpoints."""
