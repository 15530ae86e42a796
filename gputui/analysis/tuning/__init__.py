"""Judging the trials of `tune`: how fast each was, and whether its losses and its data are the baseline's."""
