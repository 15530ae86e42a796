"""meta.json: what a run is called, and what it was asked to do."""

import msgspec

from gputui.config.run_config import Config


class Code(msgspec.Struct, frozen=True, kw_only=True):
    """The user's code as it was when the run started. None is unknown."""

    commit: str | None = None
    dirty: bool | None = None
    """Whether a tracked file had changes that were not committed, or the script itself was not tracked."""
    script: str | None = None
    script_sha256: str | None = None
    changes_sha256: str | None = None
    """A hash of the source files that had such changes, to tell two dirty trees apart."""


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
    code: Code = Code()
