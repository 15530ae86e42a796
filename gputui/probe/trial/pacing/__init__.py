"""A trial of `tune`, from the inside: its seeds, its turn, its length and its report."""
