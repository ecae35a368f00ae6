"""The rules. Each looks at a sample, and gives a diagnosis for what it finds wrong. None reads the system."""
