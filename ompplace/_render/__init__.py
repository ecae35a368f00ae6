"""Draws machines and reports as text."""
