"""The search for silent bugs: one observer for each kind, or for a few that show in the same place."""
