"""A cluster across restarts of its ranks, hosted in the client or in a supervisor process."""
