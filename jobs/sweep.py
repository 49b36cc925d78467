"""`tcm sweep` as a file, for `ray job submit -- python jobs/sweep.py`."""

import sys

from tcm_ray.cli import main

if __name__ == "__main__":
    sys.exit(main(["sweep", *sys.argv[1:]]))
