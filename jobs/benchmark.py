"""`tcm benchmark` as a file, for `ray job submit -- python jobs/benchmark.py`."""

import sys

from tcm_ray.cli import main

if __name__ == "__main__":
    sys.exit(main(["benchmark", *sys.argv[1:]]))
