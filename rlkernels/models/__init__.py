"""Runs a whole Transformers model on a batch of rollouts, each distinct token once. Hosts import `api` alone."""
