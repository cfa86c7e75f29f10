"""Compares nbdist with its baselines in the same run. docs/benchmarks.md describes the method."""
