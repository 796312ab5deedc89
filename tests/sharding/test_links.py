import types

import jax
import jax.numpy as jnp
import pytest

import jmp_scale as jms
from benchmarks import sharded
from jmp_scale._targets import links
from jmp_scale._targets.devices import named
from jmp_scale._targets.hlo import Instruction
from tests.helpers import needs_compiler

GIB = 2**30


@pytest.mark.parametrize(
    ("text", "group"),
    [
        ("replica_groups={{0,2},{1,3}}", [0, 2]),
        ("replica_groups={}", [0, 1, 2, 3]),
        ("replica_groups=[2,4]<=[8], dimensions={0}", [0, 1, 2, 3]),
        ("replica_groups=[2,4]<=[4,2]T(1,0)", [0, 2, 4, 6]),
        ("replica_groups=mesh['a'=4,'b'=8] {'a'}, dimensions={2}", [0, 8, 16, 24]),
        ("replica_groups=mesh['a'=2,'b'=8] {'a','b':(2)2}", [0, 2, 8, 10]),
        ("replica_groups=mesh['a'=2,'b'=4], device_ids=([4,2]T(1,0)) {'b'}", [0, 2, 4, 6]),
        ("source_target_pairs={{0,1},{1,9}}, channel_id=2", [1, 9]),
    ],
)
def test_a_collectives_devices_are_read(text, group):
    op = types.SimpleNamespace(attributes=text)
    op.find = lambda pattern: Instruction.find(op, pattern)
    assert links.first_group(op, 4) == group


def test_one_card_in_each_host_has_only_its_network():
    seconds = links.seconds("all-gather", GIB, [0, 8, 16, 24], named("h100").rates)
    assert seconds == pytest.approx(0.75 * GIB / 50e9)


@needs_compiler("h100")
@pytest.mark.parametrize(("cards", "rate"), [(2, 450e9), (8, 450e9), (64, 400e9)])
def test_a_sum_follows_the_count_and_the_links(cards, rate):
    mesh = jax.sharding.AbstractMesh((cards,), ("x",), (jax.sharding.AxisType.Auto,))
    x = jax.ShapeDtypeStruct(
        (cards, GIB // 4), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P("x"))
    )
    slowest = jms.estimate(lambda x: x.sum(0), x, target="h100").kernels[0]
    assert slowest.seconds == pytest.approx(2 * GIB * (cards - 1) / cards / rate)


@needs_compiler("h100")
@pytest.mark.parametrize("row", sharded.ROWS, ids=lambda row: row.label)
def test_limits(row):
    exchange, memory = row.ratios()
    assert exchange <= row.limits[0] and memory <= row.limits[1]
