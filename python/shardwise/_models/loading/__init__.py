"""Builds the model that transformers and peft would load, on any layout."""
