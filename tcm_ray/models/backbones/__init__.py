"""The backbones that come with the package."""
