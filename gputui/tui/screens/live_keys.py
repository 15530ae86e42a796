"""The keys of the live screen."""

from textual.binding import Binding, BindingType

from gputui.report.panels.pages import MOST_PER_PAGE
from gputui.tui.keys import CHARTS, CURSOR, GENERAL, LOOK, RUN, grouped

LIVE_KEYS: list[BindingType] = [
    *grouped(
        RUN,
        Binding("s", "stop", "stop", tooltip="Stop the run"),
        Binding("k", "kill", "kill", tooltip="Kill the run that is stopping"),
        Binding("d", "detach", "detach", tooltip="Quit, and let the run go on"),
        Binding("v", "verdict", "verdict", tooltip="Show the verdict"),
        # With priority, so that keys which arrive in the same burst are typed and not taken as commands.
        Binding("i", "type", show=False, priority=True, tooltip="Type a line to the command"),
    ),
    *grouped(
        LOOK,
        Binding("o", "output", "output", tooltip="Show or hide the workload's output"),
        Binding("p", "profile('torch')", "profile", tooltip="Profile the next steps, or show the profile"),
        Binding("y", "profile('python')", show=False, tooltip="The same for Python, with pyinstrument"),
        Binding("f", "findings", show=False, tooltip="Show the findings in full"),
        Binding("g", "ranks", show=False, tooltip="Hide or show the ranks and their GPUs"),
        Binding("up", "scroll_output(-1)", show=False, tooltip="Scroll the output or the ranks up"),
        Binding("down", "scroll_output(1)", show=False, tooltip="Scroll the output or the ranks down"),
        Binding("pageup", "scroll_output(-10)", show=False),
        Binding("pagedown", "scroll_output(10)", show=False),
    ),
    *grouped(
        CHARTS,
        Binding("1", "zoom(0)", "zoom", key_display="1-4", tooltip="Zoom to a panel, or back"),
        *(Binding(str(index + 1), f"zoom({index})", show=False) for index in range(1, MOST_PER_PAGE)),
        Binding("n", "turn_page(1)", "more", tooltip="Next page of charts"),
        Binding("N", "turn_page(-1)", show=False, tooltip="Previous page of charts"),
        Binding("l", "toggle_view('log')", "log", tooltip="Log scale"),
        Binding("m", "toggle_view('smooth')", "smooth", tooltip="Smooth the curves"),
        Binding("h", "toggle_view('channels')", show=False, tooltip="Hide or show the loss channels"),
        # With priority, as for typing above.
        Binding("slash", "search", "find", key_display="/", priority=True, tooltip="Find a metric"),
    ),
    *grouped(
        CURSOR,
        Binding("left", "cursor(-1)", "cursor", tooltip="Move the cursor back"),
        Binding("right", "cursor(1)", show=False, tooltip="Move the cursor on"),
        Binding("shift+left", "cursor(-10)", show=False, tooltip="Move the cursor far back"),
        Binding("shift+right", "cursor(10)", show=False, tooltip="Move the cursor far on"),
    ),
    Binding("escape", "back", "back", tooltip="Drop the cursor, then the zoom, then go back", group=GENERAL),
]
