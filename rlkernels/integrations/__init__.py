"""Adapters for trainers. Each imports its host only when it is itself imported or used."""
