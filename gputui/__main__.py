"""`python -m gputui`."""

from gputui.cli import main

main()
