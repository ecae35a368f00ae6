"""Chooses the OpenMP runtime to preload, from ELF files alone: nothing is imported or run."""
