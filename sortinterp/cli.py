"""The `sortinterp` command."""
