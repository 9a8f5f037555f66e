"""Validation, autograd and the public functions."""
