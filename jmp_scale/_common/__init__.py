"""What every layer shares: pytree paths, reports, checks on settings and optional imports."""
