"""Looking at a process that gputui did not start. Nothing here signals it, or reads from a pipe of its."""
