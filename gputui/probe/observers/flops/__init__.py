"""Counting a script's tokens, samples, FLOPs and parameters. It reads shapes, and runs nothing again."""
