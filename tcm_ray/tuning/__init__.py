"""A sweep of stage-2 settings: its space, its record and its result. Ray Tune runs it from `cluster`."""
