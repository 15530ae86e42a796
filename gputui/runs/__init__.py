"""Runs on disk: their folders, reading them, and the store that holds them."""
