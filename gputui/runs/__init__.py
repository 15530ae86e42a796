"""The run store, and a run as it is read from its folder."""
