"""From options and a command to running workers."""
