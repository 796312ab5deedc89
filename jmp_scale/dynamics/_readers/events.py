"""TensorBoard event files, through TensorBoard's own reader."""

import collections
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jmp_scale._common.extras import require
from jmp_scale.dynamics._readers import names
from jmp_scale.dynamics._readers.table import LogError, Table

_FRAME_BYTES = 16  # A record's length and two checksums.
_TEXT = 7  # TensorFlow's DT_STRING.


def _events(path: Path, table: Table) -> Iterator[tuple[int, dict[str, float] | None]]:
    """Each event's step and scalars. None marks the step at which a run was resumed."""
    loader = require("tensorboard.backend.event_processing.event_file_loader", "tensorboard")
    protos = require("tensorboard.compat.proto.event_pb2", "tensorboard")
    tensors = require("tensorboard.util.tensor_util", "tensorboard")
    errors, read = require("google.protobuf.message", "tensorboard"), 0
    try:
        for record in loader.RawEventFileLoader(str(path.absolute())).Load():
            read += len(record) + _FRAME_BYTES
            event, scalars = protos.Event.FromString(record), {}
            for value in event.summary.value:
                is_one = all(dim.size == 1 for dim in value.tensor.tensor_shape.dim)
                if value.HasField("simple_value"):
                    scalars[value.tag] = value.simple_value
                elif value.HasField("tensor") and is_one and value.tensor.dtype != _TEXT:
                    scalars[value.tag] = float(tensors.make_ndarray(value.tensor).item())
            is_resumed = event.session_log.status == protos.SessionLog.START
            yield event.step, None if is_resumed else scalars
    except (errors.DecodeError, TypeError, ValueError) as error:
        raise LogError(f"{path.name} has a damaged event, ending at byte {read}: {error}") from None
    unread = path.stat().st_size - read
    if unread:
        table.notes.append(f"{path.name} ends in {unread} bytes that are cut short or damaged.")


def read_events(files: list[Path], root: Path, table: Table) -> None:
    """Reads files that are sorted by folder and age. Folders such as `validation` are no runs."""
    table.format, rows = "TensorBoard events", itertools.count()
    columns: dict[str, dict[int, Any]] = collections.defaultdict(dict)
    for folder, own in itertools.groupby(files, lambda file: file.parent.relative_to(root)):
        is_phase, first = not names.qualifiers(folder.name), next(rows)
        run = str(folder.parent if is_phase else folder)
        prefix = f"{folder.name}/" if is_phase and names.is_held_out(folder.name) else ""
        steps, runs = columns["step"], columns["run"]
        for step, scalars in itertools.chain.from_iterable(_events(file, table) for file in own):
            while scalars is None and (row := next(reversed(steps), 0)) > first:
                if steps[row] < step:
                    break
                for column in columns.values():
                    column.pop(row, None)
            row = next(rows)
            for tag, value in (scalars or {}).items():
                # Every event has its own step, so a tag such as "epoch" is not needed.
                if names.role(tag) not in ("step", "label") and table.wants(prefix + tag):
                    columns[prefix + tag][row], steps[row], runs[row] = value, step, run
    for name, column in columns.items():
        # Keras counts these in batches, and its other tags in epochs.
        is_by_batch = name.startswith("batch_") or name.endswith("_vs_iterations")
        if not (is_by_batch and "epoch_loss" in columns) or table.is_asked(name):
            (table.add_labels if name == "run" else table.add)(name, [*column], [*column.values()])
    if names.is_held_out(root.name) and root.with_name("train").is_dir():
        table.notes.append("These are validation losses. Give the folder above to read the run.")
