"""What the recorder needs for a job that it starts itself: its process, its streams and its failures."""
