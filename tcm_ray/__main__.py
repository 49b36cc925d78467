import sys

from tcm_ray.cli import main

if __name__ == "__main__":
    sys.exit(main())
