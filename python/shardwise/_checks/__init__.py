"""Finds the mistakes in a training loop that would otherwise train to a wrong result.

Most of them make a tensor differ between ranks that take it to be the same: a batch, a weight or a
gradient. So the ranks compare those, in the first steps only.
"""
