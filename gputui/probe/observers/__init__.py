"""All that the probe records beside steps and losses. Each subscribes to events, and fails alone."""
