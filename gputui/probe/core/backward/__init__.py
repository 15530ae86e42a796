"""Backward passes: the loss that each starts from, and which of them count towards a step."""
