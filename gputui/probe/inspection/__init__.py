"""Looking into a script's first steps for silent mistakes, and at its weights to see whether it learns."""
