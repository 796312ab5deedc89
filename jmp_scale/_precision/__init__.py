"""Number formats, policies and casts."""
