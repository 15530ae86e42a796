"""Verdicts, comparisons, profiles and lists, as lines of text."""
