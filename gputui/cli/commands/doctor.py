"""`gputui doctor`."""

import click

from gputui.cli import options

_SIGNS = {"ok": ("✓", "good"), "note": ("–", "warn"), "problem": ("✗", "bad")}


@click.command()
@options.json_option
def doctor(as_json: bool) -> int:
    """Say what this machine has, and what is wrong with it."""
    from gputui.hardware.doctor import examine
    from gputui.report.text.lines import strong, table, text
    from gputui.runs import store

    results = examine(store.root())
    rows = [
        [strong(*_SIGNS[result.status]) + strong(f" {result.name}"), text(result.detail)]
        for result in results
    ]
    options.print_result(results, as_json, lambda width: table(rows, width))
    return 1 if any(result.status == "problem" for result in results) else 0
