"""Reading the app's screen under Textual's Pilot."""

import time


def shown(app):
    return "\n".join(strip.text for strip in app.screen._compositor.render_strips())


async def until(pilot, condition, timeout=180):
    deadline = time.monotonic() + timeout
    while True:
        await pilot.pause(0.05)
        if result := condition():
            return result
        assert time.monotonic() < deadline, shown(pilot.app)


async def sees(pilot, text, timeout=180):
    """Waits until the screen has the text, and returns the screen."""
    return await until(pilot, lambda: text in (screen := shown(pilot.app)) and screen, timeout)
