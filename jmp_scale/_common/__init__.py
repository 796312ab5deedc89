"""Helpers that every layer shares: pytree paths, text tables and NNX detection."""
