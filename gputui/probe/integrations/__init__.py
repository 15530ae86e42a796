"""Hooks for libraries and for torch's optional parts, one file for each. None imports its library."""
