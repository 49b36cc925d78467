"""The Python API. The commands only parse their flags, call it and print."""
