"""What can be recorded, one file for each: a job that gputui starts, a process that it did not, and a log."""
