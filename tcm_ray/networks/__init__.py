"""Backbones, and readers of published checkpoints."""
