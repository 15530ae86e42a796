"""Runs the preset of the meta.json that it is given."""

import sys

from gputui.worker import process

if __name__ == "__main__":
    process.run_and_exit(sys.argv[1])
