"""`tcm stage2` as a file, for `ray job submit -- python jobs/stage2.py`."""

import sys

from tcm_ray.cli import main

if __name__ == "__main__":
    sys.exit(main(["stage2", *sys.argv[1:]]))
