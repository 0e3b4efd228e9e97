"""The styles of tensor parallelism, for any module."""
