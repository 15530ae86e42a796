"""growing.py STEPS: keeps 30 MB more in each of the first STEPS of its 32 steps."""

import sys

from pacing import wait_for_a_new

import gputui

kept = []
for step in range(1, 33):
    if step <= int(sys.argv[1]):
        kept.append(bytearray(30_000_000))
    gputui.step(1.0)
    if step % 2 == 0:
        wait_for_a_new("hostsample")
