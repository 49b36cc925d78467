"""Ray Train, Tune and Serve, and W&B: the only package that imports them."""
