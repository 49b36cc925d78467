"""Features, distances, pictures and reports."""
