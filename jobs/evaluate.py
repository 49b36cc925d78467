"""`tcm evaluate` as a file, for `ray job submit -- python jobs/evaluate.py`."""

import sys

from tcm_ray.cli import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
