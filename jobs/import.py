"""`tcm import` as a file, for `ray job submit -- python jobs/import.py`."""

import sys

from tcm_ray.cli import main

if __name__ == "__main__":
    sys.exit(main(["import", *sys.argv[1:]]))
