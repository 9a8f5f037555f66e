"""Sequences as a prefix tree in one row, and attention on it."""
