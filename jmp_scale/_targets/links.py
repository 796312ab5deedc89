"""How long a collective takes, by how many devices it joins and how many hosts they are in."""

import collections
import math
import re

import numpy as np

from jmp_scale._targets.devices import Rates
from jmp_scale._targets.hlo import Instruction


def _numbers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))


def _counted(text: str) -> np.ndarray:
    """Device numbers, written as a shape to count through and perhaps an order, `[4,2]T(1,0)`."""
    shape, _, order = map(_numbers, text.partition("T"))
    return np.arange(math.prod(shape)).reshape(shape).transpose(order or range(len(shape))).ravel()


def _along_mesh(text: str) -> list[int]:
    """Reads `mesh['a'=4,'b'=8] {'a','b':(2)2}`, where `(2)2` is the 2 that follows a first 2."""
    mesh, _, chosen = text.partition("{")
    sizes = {name: int(n) for name, n in re.findall(r"'([^']*)'=(\d+)", mesh)}
    places = np.zeros(1, int)
    for name, before, size in re.findall(r"'([^']*)'(?::\((\d+)\)(\d+))?", chosen):
        after = math.prod(list(sizes.values())[list(sizes).index(name) + 1 :])
        count = int(size or sizes[name])
        stride = after * sizes[name] // (int(before or 1) * count)
        places = np.add.outer(places, stride * np.arange(count)).ravel()
    given = mesh.partition("device_ids=")[2]
    order = _counted(given) if "[" in given else np.array(_numbers(given))
    return (order[places] if given else places).tolist()


def first_group(op: Instruction, devices: int) -> list[int]:
    """The devices of one of the groups that a collective joins. XLA has three ways to list them."""
    pairs = op.find(r"source_target_pairs=\{([\d,{}]*)\}")
    if pairs:
        return max(map(_numbers, pairs.split("},")), key=lambda pair: abs(pair[0] - pair[1]))
    listed = op.find(r"replica_groups=\{\{([\d,]+)\}")
    counted = op.find(r"replica_groups=(\[\d+,\d+\]<=\[[\d,]+\](?:T\([\d,]+\))?)")
    on_mesh = op.find(r"replica_groups=(mesh\[[^{]*\{[^}]*)\}")
    if counted:
        shape, _, numbers = counted.partition("<=")
        return _counted(numbers)[: _numbers(shape)[1]].tolist()
    if on_mesh:
        return _along_mesh(on_mesh)
    return _numbers(listed) if listed else list(range(devices))


def seconds(kind: str, nbytes: int, group: list[int], rates: Rates) -> float:
    """The least time for a collective whose larger side has `nbytes` on each device."""
    hosts = collections.Counter(device // rates.per_host for device in group)
    count, local = len(group), min(hosts.values())
    if kind.startswith("collective-permute"):
        return nbytes / (rates.link if len(hosts) == 1 else rates.network)
    if "all-to-all" in kind:
        return nbytes / count * max((local - 1) / rates.link, (count - local) / rates.network)
    # Rings leave a host through the network cards of all its devices in the group.
    rate = rates.link if len(hosts) == 1 else min(rates.link, local * rates.network)
    passes = 2 if kind.startswith("all-reduce") else 1  # It scatters, and then gathers.
    return passes * nbytes * (count - 1) / count / rate
