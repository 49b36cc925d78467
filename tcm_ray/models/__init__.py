"""Backbones, precision, the generator and its folder; importers and exporters."""
