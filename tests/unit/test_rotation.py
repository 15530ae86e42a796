"""Following a log through its rotations."""

import gzip
import logging.handlers
import tempfile
from contextlib import closing
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gputui.runs.rotation import RotatingTail

seeded = settings(derandomize=True, max_examples=200, deadline=None, suppress_health_check=list(HealthCheck))


def news(tail, **options):
    return b"".join(tail.chunks(**options)).decode()


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def rename(path, backup):
    path.rename(backup)
    path.touch()


def copy_and_truncate(path, backup):
    backup.write_bytes(path.read_bytes())
    path.write_bytes(b"")


def pack_and_truncate(path, backup):
    Path(f"{backup}.gz").write_bytes(gzip.compress(path.read_bytes()))
    path.write_bytes(b"")


def replace_with_a_copy(path, backup):
    backup.write_bytes(path.read_bytes())
    backup.replace(path)


ROTATIONS = st.sampled_from([rename, copy_and_truncate, pack_and_truncate, replace_with_a_copy])


@seeded
@given(st.lists(st.tuples(st.integers(0, 4), ROTATIONS, st.integers(1, 9)), max_size=5))
def test_no_line_is_lost_or_doubled(tmp_path, rounds):
    path, lines = Path(tempfile.mkdtemp(dir=tmp_path), "train.log"), [f"step {step}\n" for step in range(99)]
    append(path, lines[0])
    with closing(RotatingTail(path)) as tail:
        read, count = news(tail), 1
        for index, (before, rotate, after) in enumerate(rounds):
            append(path, "".join(lines[count : count + before]))
            rotate(path, path.with_name(f"train.log-2026010{index}"))
            append(path, "".join(lines[count + before : count + before + after]))
            read, count = read + news(tail), count + before + after
    assert read == "".join(lines[:count])


@seeded
@given(st.lists(st.integers(0, 12), max_size=6))
def test_several_rotations_between_two_looks_lose_nothing(tmp_path, bursts):
    path = Path(tempfile.mkdtemp(dir=tmp_path), "train.log")
    append(path.with_name("train.log.1"), "an earlier job\n")
    handler = logging.handlers.RotatingFileHandler(path, maxBytes=25, backupCount=9)
    with closing(handler), closing(RotatingTail(path)) as tail:
        read, count = "", 0
        for burst in bursts:
            for _ in range(burst):
                count += 1
                handler.emit(logging.makeLogRecord({"msg": f"step {count}"}))
            read += news(tail)
    assert read == "".join(f"step {step}\n" for step in range(1, count + 1))


def test_a_writer_may_go_on_in_the_renamed_file(tmp_path):
    path = tmp_path / "train.log"
    with path.open("w", buffering=1) as writer, closing(RotatingTail(path)) as tail:
        writer.write("one\n")
        rename(path, tmp_path / "old")
        append(path, "two\n")
        assert news(tail) == "one\ntwo\n"
        writer.write("three\nfour")
        assert news(tail) == "three\n"
        assert news(tail, is_last=True) == "four\n"


def test_a_writer_that_keeps_its_place_leaves_no_zeros_and_no_broken_line(tmp_path):
    path = tmp_path / "train.log"
    with path.open("wb", buffering=0) as writer, closing(RotatingTail(path)) as tail:
        writer.write(b"one\n")
        read = news(tail)
        writer.write(b"loss 0.")
        copy_and_truncate(path, tmp_path / "train.log.1")
        writer.write(b"25\n")
        assert read + news(tail) == "one\nloss 0.25\n"


def test_an_overwritten_file_starts_on_a_new_line_however_long_it_is(tmp_path):
    (path := tmp_path / "train.log").write_text("loss nan")
    with closing(RotatingTail(path)) as tail:
        read = news(tail)
        path.write_text("step 1 loss 0.5\n")
        assert (read + news(tail), tail.overwrites) == ("loss nan\nstep 1 loss 0.5\n", 1)
