"""A run as one HTML page, which has no script and asks for nothing outside itself."""
