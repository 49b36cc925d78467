"""Readers of other projects' models."""
