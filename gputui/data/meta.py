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
    variables: dict[str, str] | None = None
    """Those of config.environment.STORED that were set. None in a run that did not store them."""
    takes_typing: bool = False
    """Whether the command's stdin is what is typed in the app."""
