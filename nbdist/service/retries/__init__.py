"""Runs a job with `max_restarts` again, on new ranks, after a rank's death."""
