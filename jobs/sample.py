"""`tcm sample` as a file, for `ray job submit -- python jobs/sample.py`."""

import sys

from tcm_ray.cli import main

if __name__ == "__main__":
    sys.exit(main(["sample", *sys.argv[1:]]))
