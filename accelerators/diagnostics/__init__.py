"""Stall reports: where each rank is, once the job has stopped making progress."""
