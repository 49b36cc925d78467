"""The mathematics. No I/O, no random state and no devices: callers pass noise and times in.

Objectives are read when settings are checked, so only `preconditioners` and `samplers` import torch as they load.
"""
