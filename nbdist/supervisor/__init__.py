"""Launches the ranks, and schedules and monitors their jobs."""
