"""Topology and options in, plan out. Nothing here touches the system."""
