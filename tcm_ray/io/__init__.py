"""Storage, versioned documents, and output for people."""
