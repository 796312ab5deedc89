"""The `jmp-scale` command."""
