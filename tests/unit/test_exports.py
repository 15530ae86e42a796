"""The HTML page, and what the other exports have of a job's own metrics and its source."""

import csv
import io
import math
import re
from html.parser import HTMLParser

import pytest
from msgspec.structs import replace

from gputui.analysis.judge import judge
from gputui.analysis.verdict import Cause, Finding
from gputui.protocol.reporters import Reporter
from gputui.report.export.formats import FORMATS
from gputui.runs.folder import RunFolder
from gputui.runs.run import Run
from support.recordings import RECORDINGS, command, recording, steps, written

MARKUP = '"></title></style><script>alert(1)</script><img src=//example.com/x>'


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(page)

    def handle_starttag(self, name, attributes):
        self.elements.append((name, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def assert_self_contained(self):
        for name, attributes in self.elements:
            assert name not in ("script", "img", "link", "iframe", "a")
            assert not [key for key in attributes if key in ("src", "href") or key.startswith("on")]
            assert not re.search(
                "nan|inf", "".join(attributes.get(key, "") for key in ("d", "x", "y", "cx", "cy"))
            )
        assert "url(" not in self.text and "@import" not in self.text


def exported(kind, run, verdict=None):
    file = io.StringIO()
    FORMATS[kind].write(run, verdict or judge(run), file)
    return file.getvalue()


@pytest.mark.parametrize("name", sorted(path.name for path in RECORDINGS.iterdir()))
def test_every_recording_makes_a_page(name):
    run = Run(RunFolder(RECORDINGS / name))
    verdict = run.verdict()
    page = Parsed(exported("html", run, verdict))
    page.assert_self_contained()
    assert verdict.headline.replace("`", "") in page.text
    assert all(finding.kind in page.text for finding in verdict.findings)
    assert any(name == "path" and "L" in attributes["d"] for name, attributes in page.elements)


def test_all_of_the_users_text_is_escaped():
    series = {"loss": [3.0, 2.0], MARKUP: [1.0, 2.0], MARKUP + "2": [5.0, 5.0]}
    run = written(command("python", "train.py", MARKUP), steps(**series))
    verdict = judge(run)
    verdict = replace(
        verdict,
        name=MARKUP,
        headline=f"`{MARKUP}`",
        notices=[MARKUP],
        findings=[Finding(MARKUP, MARKUP, MARKUP, MARKUP)],
        cause=Cause("exception", 1, MARKUP, MARKUP, MARKUP),
        source=replace(verdict.source, cwd=MARKUP),
    )
    page = Parsed(exported("html", run, verdict))
    page.assert_self_contained()
    assert page.text.count(MARKUP) >= 14


@pytest.mark.parametrize(
    "values",
    [[], [1.0], [0.0] * 200, [math.nan] * 3, [1.0, math.inf, -1e308, 1e308], [10.0**-n for n in range(300)]],
)
def test_any_values_can_be_charted(values):
    run = written(command(), steps(loss=values, val_loss=values, reward=values[::-1]))
    page = Parsed(exported("html", run))
    page.assert_self_contained()
    assert ("not finite" in page.text) == (not all(map(math.isfinite, values)))


def test_the_best_validation_loss_is_marked_where_it_is():
    run = written(command(), steps(loss=[4.0, 3.0, 2.0, 1.0], val_loss=[4.0, 2.5, 3.0, 3.5]))
    page = Parsed(exported("html", run))
    assert "best 2.500 at step 2" in page.text
    (ring,) = [
        attributes for name, attributes in page.elements if name == "circle" and attributes["r"] == "6"
    ]
    assert ring["cx"] == "50.00%"


def test_a_long_run_makes_a_small_page():
    run = written(command(), steps(loss=[1 + math.sin(step) for step in range(200_000)]))
    assert len(exported("html", run)) < 200_000


@pytest.mark.parametrize("kind", ["html", "markdown", "text"])
def test_exports_show_the_command_and_the_commit(kind):
    folder = recording(
        "script-healthy", config=lambda config: config.update(command=["python", "t.py", "--lr", "1"])
    )
    folder.write_meta(
        replace(folder.meta, code=replace(folder.meta.code, commit="abcdef1234" * 4, dirty=True))
    )
    text = exported(kind, Run(folder))
    assert "python t.py --lr 1" in text and re.search(r"abcdef1234\w*, dirty", text)


def test_the_csv_has_each_of_the_jobs_metrics_once():
    def reported(name, points):
        return {"type": "logged", "by": str(next(iter(Reporter))), "values": {name: points}}

    run = written(
        command(),
        steps(loss=[3.0, 2.0, 1.0], eval_loss=[None, 2.5, 2.4]),
        reported("reward", [(0, 1.0), (2, 5.0), (2, 7.0)]),
    )
    heads, *rows = csv.reader(exported("csv", run).splitlines())
    assert heads == ["step", "loss", "step_ms", "eval_loss", "reward"]
    assert [(row[0], row[-1]) for row in rows] == [("0", "1"), ("1", ""), ("2", "7"), ("3", "")]
