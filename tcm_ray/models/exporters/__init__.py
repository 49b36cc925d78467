"""Generators that run without this package."""
