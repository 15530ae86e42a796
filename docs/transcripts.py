"""Runs the commands of a page, and writes their real output into it: python docs/transcripts.py PAGE...

It runs every line of a page's `sh` blocks, and the `$ ` line that starts each `console` block, in order.
The rest of a `console` block is replaced with that command's stdout. Comments just above a block steer it:

    <!-- not run -->       leave the block alone
    <!-- exit: 1 -->       its commands end with this code, not with 0
    <!-- keep: REGEX -->   show only the paragraphs that have a matching line, and mark each gap with […]

The page's line that starts with "*Output from" is replaced with one that names the device and torch.

The commands run in a temporary copy of examples/ and tests/recordings, with a GPUTUI_HOME of their own.
`python` is this interpreter, and `gputui` is this checkout's, installed or not. With no terminal, gputui
prints 100 columns.
"""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CUT = "[…]"

_BLOCK = re.compile(
    r"^(?P<comments>(?:<!-- .* -->\n)*)```(?P<kind>sh|console)\n(?P<body>(?:.*\n)*?)```$", re.M
)
_COMMENT = re.compile(r"<!-- (?:(not run)|(exit|keep): (.+)) -->")
_STAMP = re.compile(r"^\*Output from .*\*$", re.M)
_COPIED = ("examples", "tests/recordings")


@dataclass(frozen=True)
class Block:
    commands: list[str]
    shows_output: bool
    is_run: bool
    exit_code: int
    keep: str | None
    span: tuple[int, int]
    """Where the text between its fences lies in the page."""


@dataclass(frozen=True)
class Result:
    block: Block
    command: str
    exit_code: int
    stdout: str
    stderr: str


def blocks_of(page: str) -> list[Block]:
    return [_block(found) for found in _BLOCK.finditer(page)]


def _block(found: re.Match[str]) -> Block:
    options = {}
    for comment in found["comments"].splitlines():
        if not (parsed := _COMMENT.fullmatch(comment)):
            raise ValueError(f"{comment} is none of 'not run', 'exit: CODE' and 'keep: REGEX'.")
        options[parsed[1] or parsed[2]] = parsed[3]
    lines, shows_output = found["body"].splitlines(), found["kind"] == "console"
    if shows_output and not found["body"].startswith("$ "):
        raise ValueError(f"A console block must start with '$ ' and its command, not with {lines[:1]}.")
    return Block(
        commands=[lines[0].removeprefix("$ ")] if shows_output else lines,
        shows_output=shows_output,
        is_run="not run" not in options,
        exit_code=int(options.get("exit", 0)),
        keep=options.get("keep"),
        span=found.span("body"),
    )


class Reader:
    """Follows a page as a reader would, in a copy of what the pages use that it makes under `folder`."""

    def __init__(self, folder: Path) -> None:
        folder = folder.resolve()
        self.clone, self.home, programs = folder / "clone", folder / "home", folder / "bin"
        for name in _COPIED:
            shutil.copytree(ROOT / name, self.clone / name)
        programs.mkdir()
        for name, words in {"python": [sys.executable], "gputui": [sys.executable, "-m", "gputui"]}.items():
            (programs / name).write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
            (programs / name).chmod(0o755)
        inherited = [
            os.path.abspath(one) for one in os.environ.get("PYTHONPATH", "").split(os.pathsep) if one
        ]
        self._environment = os.environ | {
            "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join([str(ROOT), *inherited]),
            "GPUTUI_HOME": str(self.home),
            "PYTHONIOENCODING": "utf-8",
        }

    def follow(self, page: str) -> Iterator[Result]:
        for block in blocks_of(page):
            for command in block.commands if block.is_run else []:
                done = self.shell(command)
                yield Result(block, command, done.returncode, self._anonymous(done.stdout), done.stderr)

    def shell(self, command: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            ["sh", "-c", command],
            cwd=self.clone,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            check=False,
        )

    def verdict(self, run: str) -> dict:
        return json.loads(self.shell(f"gputui show {run} --json").stdout)

    def stamp(self) -> str:
        """The line that says where the latest run was made."""
        environment = self.verdict("last")["environment"]
        device = environment["device"] + (" (no GPU)" if environment["device_kind"] == "cpu" else "")
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        machine = f"{device}, {cores} cores, torch {environment['torch']}"
        return f"*Output from {machine}. Paths are replaced by `<names>`, and `{CUT}` marks lines left out.*"

    def _anonymous(self, output: str) -> str:
        paths = {
            self.clone: "<clone>",
            self.home: "<GPUTUI_HOME>",
            sys.executable: "<python>",
            ROOT: "<clone>",
        }
        for path in sorted(paths, key=lambda one: -len(str(one))):
            output = output.replace(str(path), paths[path])
        return re.sub(rf"(?<![\w./-]){re.escape(socket.gethostname())}(?![\w/-])", "<host>", output)


def shortened(output: str, keep: str | None) -> str:
    """The paragraphs that have a line which matches `keep`, with a mark in place of each run of others."""
    shown: list[str] = []
    for paragraph in output.strip("\n").split("\n\n"):
        if keep is None or re.search(keep, paragraph, re.M):
            shown.append(paragraph)
        elif shown[-1:] != [CUT]:
            shown.append(CUT)
    return "\n\n".join(shown)


def filled(page: str, results: list[Result], stamp: str) -> str:
    for result in reversed(results):  # From the end, so that the earlier spans stay right.
        if result.block.shows_output:
            start, end = result.block.span
            body = f"$ {result.command}\n{shortened(result.stdout, result.block.keep)}\n"
            page = page[:start] + body + page[end:]
    return _STAMP.sub(lambda _: stamp, page)


def surprise(result: Result) -> str | None:
    """How a command did otherwise than its page expects, if it did."""
    if result.exit_code != result.block.exit_code:
        wanted = result.block.exit_code
        return f"`{result.command}` exited with {result.exit_code}, not {wanted}:\n{result.stderr[-2000:]}"
    if result.block.shows_output and shortened(result.stdout, result.block.keep) in ("", CUT):
        return f"`{result.command}` printed nothing that its block keeps."
    return None


def refill(path: Path) -> list[str]:
    """Rewrites a page and returns its surprises. The whole output is printed, to read the prose against."""
    page, results = path.read_text(encoding="utf-8"), []
    with tempfile.TemporaryDirectory() as folder:
        reader = Reader(Path(folder))
        for result in reader.follow(page):
            print(f"$ {result.command}\n{result.stdout}", flush=True)
            results.append(result)
        path.write_text(filled(page, results, reader.stamp()), encoding="utf-8")
    return [f"{path}: {words}" for result in results if (words := surprise(result))]


def main(pages: list[str]) -> str | None:
    if not pages:
        return __doc__
    return "\n".join(words for page in pages for words in refill(Path(page))) or None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
