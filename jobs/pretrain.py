"""`tcm pretrain` as a file, for `ray job submit -- python jobs/pretrain.py`."""

import sys

from tcm_ray.cli import main

if __name__ == "__main__":
    sys.exit(main(["pretrain", *sys.argv[1:]]))
