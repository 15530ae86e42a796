"""Confining a trial with Landlock and seccomp. It runs in the process that starts the trial's command."""
