"""`tcm export` as a file, for `ray job submit -- python jobs/export.py`."""

import sys

from tcm_ray.cli import main

if __name__ == "__main__":
    sys.exit(main(["export", *sys.argv[1:]]))
