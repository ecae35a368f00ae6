"""Reads a machine, live or replayed, into a Topology. Every read goes through a root folder or an archive."""
