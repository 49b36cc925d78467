"""Sources, shards, their order and streaming."""
