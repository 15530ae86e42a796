"""`gputui doctor`."""

import sys

import click

from gputui.cli import options


@click.command()
@options.json_option
def doctor(as_json: bool) -> int:
    """Say what this machine has, and what is wrong with it."""
    from gputui.hardware.doctor import examine
    from gputui.report.text.lines import strong, table, text
    from gputui.report.text.terminal import Terminal
    from gputui.runs import store

    results = examine(store.root())
    if as_json:
        options.print_json(results)
    else:
        signs = {"ok": ("✓", "good"), "note": ("–", "warn"), "problem": ("✗", "bad")}
        rows = [
            [strong(*signs[result.status]) + strong(f" {result.name}"), text(result.detail)]
            for result in results
        ]
        terminal = Terminal(sys.stdout)
        terminal.print(table(rows, terminal.width))
    return 1 if any(result.status == "problem" for result in results) else 0
