"""Keeping a trial from leaving a trace: in the user's files, or in a tracker."""
