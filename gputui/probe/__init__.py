"""Runs inside a training process. It needs only the standard library and the torch that it finds."""
