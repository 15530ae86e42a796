"""meta.json: what a run is called, and what it was asked to do."""

import msgspec

from gputui.config.run_config import Config


class Meta(msgspec.Struct, frozen=True, kw_only=True):
    format: int
    id: str
    name: str
    created: float
    gputui: str
    cwd: str
    config: Config
    sweep: str | None = None
    """The id that the trials of one sweep or fit share."""
