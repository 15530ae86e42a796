"""Runs as charts, text and exports. Nothing here knows about Textual."""
