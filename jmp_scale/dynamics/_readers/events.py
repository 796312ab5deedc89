"""TensorBoard event files, through TensorBoard's own reader."""

import collections
from pathlib import Path
from typing import Any

from jmp_scale._common.extras import require
from jmp_scale.dynamics._readers import names
from jmp_scale.dynamics._readers.table import LogError, Table

_FRAME_BYTES = 16  # A record's length and two checksums.


def read_events(path: Path, table: Table) -> None:
    loader = require("tensorboard.backend.event_processing.event_file_loader", "tensorboard")
    protos = require("tensorboard.compat.proto.event_pb2", "tensorboard")
    tensors = require("tensorboard.util.tensor_util", "tensorboard")
    errors = require("google.protobuf.message", "tensorboard")
    table.format, read = "TensorBoard events", 0
    columns: Any = collections.defaultdict(dict)
    try:
        for row, record in enumerate(loader.RawEventFileLoader(str(path.absolute())).Load()):
            read += len(record) + _FRAME_BYTES
            event = protos.Event.FromString(record)
            for value in event.summary.value:
                # Every event has its own step, so a tag such as "epoch" is not needed.
                if names.role(value.tag) in ("step", "label") or not table.wants(value.tag):
                    continue
                if value.HasField("simple_value"):
                    columns[value.tag][row] = value.simple_value
                elif value.HasField("tensor") and not value.tensor.tensor_shape.dim:
                    columns[value.tag][row] = float(tensors.make_ndarray(value.tensor))
                columns["step"][row] = event.step
    except (errors.DecodeError, TypeError, ValueError) as error:
        raise LogError(f"the event that ends at byte {read} is damaged: {error}") from None
    for name, values in columns.items():
        table.add(name, list(values), list(values.values()))
    if unread := path.stat().st_size - read:
        table.notes.append(f"The last {unread} bytes are cut short or damaged, and were left out.")
