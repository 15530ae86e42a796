"""Making one line of a record that is printed over several."""

import re

from gputui.logs.text import is_rich_bar
from gputui.plaintext import plain

_BOXED_PAIR = re.compile(r"\s*[|│] +([\w/.@-]+) +[|│] +(\S*) *[|│]\s*$")
_WRAPPED = " " * 20
_MOST_PIECES = 300


class Blocks:
    """Joins the wrapped metrics of Lightning's Rich bar, and the boxes that Stable-Baselines3 prints."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._is_a_box = False
        self._section = ""

    def lines_after(self, line: str) -> list[str]:
        """Takes a line, and returns those that are complete."""
        if not (self._pieces or "•" in line or "| " in line[:10] or "│ " in line[:10]):
            return [line]
        text = plain(line)
        if self._pieces and not self._is_a_box and text.startswith(_WRAPPED) and text.strip():
            self._pieces.append(text.strip())
            return self.flush() if len(self._pieces) > _MOST_PIECES else []
        pair = _BOXED_PAIR.match(text)
        if pair and pair[1][0].isalpha():
            done = [] if self._is_a_box and len(self._pieces) < _MOST_PIECES else self.flush()
            self._is_a_box = True
            if pair[1].endswith("/"):
                self._section = pair[1]
            self._pieces.append(f"{self._section}{pair[1]}: {pair[2]} |" if pair[2] else "")
            return done
        done = self.flush()
        if is_rich_bar(text):
            self._pieces = [text.strip()]
            return done
        return [*done, line]

    def flush(self) -> list[str]:
        pieces, self._pieces, self._is_a_box, self._section = self._pieces, [], False, ""
        return [" ".join(pieces)] if pieces else []
