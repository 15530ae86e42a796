"""Keeping a trial from leaving a trace: in the user's files, or in a tracker.

The promise rests on `kernel/landlock.py` alone, under which no write can leave the trial's own folder and the
caches. `kernel/seccomp.py` closes Landlock's gaps. All else is there so that a script still works: its writes
are redirected to an overlay, from which Python reads them back.
"""
