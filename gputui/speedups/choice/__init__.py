"""Times the job with and without its speed-ups, in the run itself, and keeps those that are faster."""
