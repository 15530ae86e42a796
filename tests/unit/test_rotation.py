"""Following a log through its rotations."""

import gzip
import logging.handlers
import queue
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gputui.events import Notice
from gputui.protocol.notices import why_no_pass
from gputui.recorder.log_follower import LogFollower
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


def pack_and_remove(path, backup):
    Path(f"{backup}.gz").write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()
    path.touch()


@seeded
@given(
    st.sampled_from([rename, pack_and_remove, copy_and_truncate, pack_and_truncate]),
    st.sampled_from(["train.log-202601{:02}", "train.2026-01-01_10-{:02}.log"]),
    st.lists(st.sampled_from(["write", "rotate", "look"]), max_size=25),
)
def test_rotations_and_looks_in_any_order_lose_nothing(tmp_path, rotate, backup, actions):
    path = Path(tempfile.mkdtemp(dir=tmp_path), "train.log")
    path.touch()
    with closing(RotatingTail(path)) as tail:
        read = written = ""
        for index, action in enumerate([*actions, "write", "look"]):
            if action == "write":
                append(path, f"step {index}\n")
                written += f"step {index}\n"
            elif action == "rotate":
                rotate(path, path.with_name(backup.format(index)))
            else:
                read += news(tail)
    assert (read, tail.may_have_lost_lines) == (written, False)


@pytest.mark.parametrize("rotate", [rename, pack_and_remove, copy_and_truncate])
def test_a_backup_that_is_gone_before_it_was_seen_is_a_loss(tmp_path, rotate):
    (path := tmp_path / "train.log").write_text("one\n")
    with closing(RotatingTail(path)) as tail:
        read = news(tail)
        for line in ("two\n", "three\n", "four\n"):
            append(path, line)
            rotate(path, tmp_path / "train.log.1")
        assert (read + news(tail)).endswith("four\n")
        assert tail.may_have_lost_lines


def test_a_backup_that_is_being_packed_is_waited_for(tmp_path):
    (path := tmp_path / "train.log").write_text("one\n")
    with closing(RotatingTail(path)) as tail:
        read, packed = news(tail), gzip.compress(b"two\n")
        rename(path, tmp_path / "train.log.2")
        (tmp_path / "train.log.1.gz").write_bytes(packed[:-6])
        append(path, "three\n")
        read += news(tail)
        (tmp_path / "train.log.1.gz").write_bytes(packed)
        assert (read + news(tail), tail.may_have_lost_lines) == ("one\ntwo\nthree\n", False)


def test_lost_lines_bar_a_pass(tmp_path):
    (path := tmp_path / "train.log").write_text("step 1 loss 3\nstep 2 loss 2\n")
    records = queue.Queue()
    follower = LogFollower(path, None, records.put)
    records.get()
    path.write_text("step 9 loss 1\n")
    follower.finish(on_wait=lambda: None)
    assert any(why_no_pass(one.topic) for one in records.queue if isinstance(one, Notice))
