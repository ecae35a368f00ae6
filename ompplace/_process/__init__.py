"""Live processes: what /proc says of them, their masks, their descendants and their locks."""
