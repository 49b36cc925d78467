"""`tcm stage1` as a file, for `ray job submit -- python jobs/stage1.py`."""

import sys

from tcm_ray.cli import main

if __name__ == "__main__":
    sys.exit(main(["stage1", *sys.argv[1:]]))
