"""Reads the files of Hugging Face models. Needs the `train` extra."""
