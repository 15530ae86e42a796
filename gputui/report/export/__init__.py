"""Writing a run to a file or a tracker."""
