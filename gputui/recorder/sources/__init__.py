"""What can be recorded, one file for each: a job that gputui starts, and a log."""
