"""Sweeps: the public functions, the space of parameters, and the search through it."""
