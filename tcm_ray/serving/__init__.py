"""The HTTP service, apart from Ray: its routes, its batching and its model."""
