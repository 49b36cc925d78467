"""`tcm serve` as a file, for `ray job submit -- python jobs/serve.py`."""

import sys

from tcm_ray.cli import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
