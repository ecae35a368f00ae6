"""Starts workers for `run`, and sees to it that they end together."""
