"""Text, sizes, files and other helpers that know nothing of training."""
