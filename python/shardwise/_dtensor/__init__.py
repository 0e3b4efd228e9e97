"""The Python side of the C++ DTensor."""
