"""The mathematics. No I/O, no random state and no devices: callers pass noise and times in."""
