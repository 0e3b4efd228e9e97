"""Gathers what the planner's search needs to know of a model and a machine, and calls it."""
