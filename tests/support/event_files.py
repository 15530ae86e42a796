"""Writing TensorBoard's event files, with TensorBoard's own classes."""

import io

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


def framed(*records):
    file = io.BytesIO()
    for record in records:
        RecordWriter(file).write(record)
    return file.getvalue()


def event(time, step, tag, value):
    """`value` is a number or a TensorProto."""
    kind = {"simple_value": value} if isinstance(value, int | float) else {"tensor": value}
    summary = Summary(value=[Summary.Value(tag=tag, **kind)])
    return Event(wall_time=time, step=step, summary=summary).SerializeToString()


def write_events(folder, scalars):
    """Writes (time, step, tag, value) tuples to a new file in the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"events.out.tfevents.{len(list(folder.iterdir()))}.host"
    first = Event(wall_time=0, file_version="brain.Event:2").SerializeToString()
    path.write_bytes(framed(first, *(event(*scalar) for scalar in scalars)))
    return path


def curve(tag, values, *, first_step=1, start_s=0):
    """A value a second, at steps that count up by one."""
    return [(start_s + index, first_step + index, tag, value) for index, value in enumerate(values)]
