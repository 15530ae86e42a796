"""Reading the app's screen under Textual's Pilot."""

import time


def shown(app):
    return "\n".join(strip.text for strip in app.screen._compositor.render_strips())


async def sees(pilot, text, timeout=120):
    deadline = time.monotonic() + timeout
    while True:
        await pilot.pause(0.05)
        if text in (screen := shown(pilot.app)):
            return screen
        assert time.monotonic() < deadline, screen
