"""Applies each feature to a described model. `layout.py` has their order."""
