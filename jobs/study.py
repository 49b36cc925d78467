"""`tcm study` as a file, for `ray job submit -- python jobs/study.py`."""

import sys

from tcm_ray.cli import main

if __name__ == "__main__":
    sys.exit(main(["study", *sys.argv[1:]]))
