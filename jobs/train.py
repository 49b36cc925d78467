"""`tcm train` as a file, for `ray job submit -- python jobs/train.py`."""

import sys

from tcm_ray.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
