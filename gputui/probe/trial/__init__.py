"""A trial of `tune` or `fit`, from the inside: what keeps it from the user's files, and its pacing."""
