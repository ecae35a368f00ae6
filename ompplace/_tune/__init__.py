"""Measures a command under several plans. `space`, `model`, `search` and `verdict` are pure."""
