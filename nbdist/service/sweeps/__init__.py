"""Runs the trials of a sweep, as jobs on partitions of the ranks."""
