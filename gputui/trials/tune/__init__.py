"""`tune`: finding the speed-ups that make a command faster, and proving that they do."""
