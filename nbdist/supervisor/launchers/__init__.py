"""Starts and stops a cluster's processes: on this host, over ssh, or on Slurm's nodes."""
