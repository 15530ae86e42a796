"""The evidence for the `learning` check: whether the weights change, and whether they stay finite."""
