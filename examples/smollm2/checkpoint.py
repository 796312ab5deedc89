"""Saving a run with Orbax, and resuming it."""

from pathlib import Path

import orbax.checkpoint as ocp
from flax import nnx

import jmp_scale as jms

from .model import SmolLM2
from .train import Overrides

Settings = dict[str, str | float | bool | None]


def _manager(folder: Path) -> ocp.CheckpointManager:
    folder.mkdir(parents=True, exist_ok=True)  # Orbax would find a bad path only when it saves.
    return ocp.CheckpointManager(
        folder.resolve(), options=ocp.CheckpointManagerOptions(max_to_keep=1)
    )


def _state(model: SmolLM2, optimizer: jms.flax.Optimizer) -> dict[str, nnx.State]:
    # Weights that are not trained come from the hub again, so a LoRA checkpoint is small.
    return {"weights": nnx.state(model, optimizer.wrt), "optimizer": nnx.state(optimizer)}


def save(
    folder: Path,
    model: SmolLM2,
    optimizer: jms.flax.Optimizer,
    settings: Settings,
    overrides: Overrides,
) -> None:
    """Saves the run, in place of the folder's last checkpoint."""
    items = ocp.args.Composite(
        state=ocp.args.StandardSave(_state(model, optimizer)),
        run=ocp.args.JsonSave({"settings": settings, "overrides": overrides}),
    )
    with _manager(folder) as manager:
        manager.save(int(optimizer.step[...]), args=items)


def restore(
    folder: Path, model: SmolLM2, optimizer: jms.flax.Optimizer, settings: Settings
) -> Overrides | None:
    """Loads the last checkpoint in place and returns its overrides, or None if there is none."""
    with _manager(folder) as manager:
        if (step := manager.latest_step()) is None:
            return None
        run = manager.restore(step, args=ocp.args.Composite(run=ocp.args.JsonRestore()))["run"]
        for name, saved in (dict.fromkeys(settings) | run["settings"]).items():
            if settings[name] != saved:
                raise ValueError(
                    f"{folder} was saved with {name}={saved}, but this run has {settings[name]}. "
                    "Use the same settings, or another folder."
                )
        items = ocp.args.Composite(state=ocp.args.StandardRestore(_state(model, optimizer)))
        state = manager.restore(step, args=items)["state"]
    nnx.update(model, state["weights"])
    nnx.update(optimizer, state["optimizer"])
    jms.check(optimizer)
    return run["overrides"]
