"""`tcm prepare` as a file, for `ray job submit -- python jobs/prepare.py`."""

import sys

from tcm_ray.cli import main

if __name__ == "__main__":
    sys.exit(main(["prepare", *sys.argv[1:]]))
