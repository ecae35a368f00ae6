"""Turns values into the text that the verbs print."""
