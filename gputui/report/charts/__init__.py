"""Drawing curves and axes with characters."""
