"""Saving and loading the state of any module and optimizer."""
