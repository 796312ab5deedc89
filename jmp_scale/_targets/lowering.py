"""Lowering a call for a set of devices that its arguments are not on."""

import re
import warnings
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jmp_scale._common import nnx
from jmp_scale._jaxpr.staging import stage
from jmp_scale._targets.hlo import Instruction, dtype_name

_PRODUCTS = ("stablehlo.dot_general", "stablehlo.convolution")
_ANNOTATION = re.compile(r"<(\w+),(\w+)>")


def _named_sharding(leaf: object) -> NamedSharding | None:
    sharding = getattr(leaf, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def mesh_of_arguments(args: Sequence[object], devices: int | None) -> AbstractMesh | None:
    """The mesh of the arguments, or else the current one."""
    meshes = [s.mesh for s in map(_named_sharding, jax.tree.leaves(args)) if s and s.mesh.shape]
    meshes = meshes or [mesh for mesh in [jax.sharding.get_abstract_mesh()] if mesh.shape]
    if not meshes:
        return None
    shapes = {mesh.shape_tuple for mesh in meshes}
    if len(shapes) > 1:
        raise ValueError(f"args are sharded over different meshes, {sorted(shapes)}. Use one.")
    if devices not in (None, meshes[0].size):
        raise ValueError(
            f"devices is {devices}, but the mesh {dict(meshes[0].shape)} has {meshes[0].size}. "
            "Change one of them, or leave devices out."
        )
    return meshes[0].abstract_mesh


def _mesh_of(devices: Sequence[jax.Device], shape: AbstractMesh | None) -> Mesh:
    if shape is not None:
        return Mesh(np.reshape(devices, shape.axis_sizes), shape.axis_names, shape.axis_types)
    if len(devices) == 1:
        return Mesh(np.reshape(devices, ()), ())
    return Mesh(np.array(devices), ("data",), (AxisType.Auto,))


def lower(
    fun: Callable[..., object],
    args: Sequence[object],
    shape: AbstractMesh | None,
    devices: Sequence[jax.Device],
    donated: Sequence[int],
) -> jax.stages.Lowered:
    """Lowers `fun(*args)` for `devices`, laid out as `shape`. Only the arguments' types count."""
    mesh = _mesh_of(devices, shape)
    # `shard_map` must be traced under the mesh that the user made. If there is none, we use ours,
    # which also names the kind of device, as a Pallas kernel may ask for that.
    traced_on = mesh.abstract_mesh if shape is None else shape

    def typed(x: jax.Array) -> jax.ShapeDtypeStruct:
        aval = jax.typeof(x)
        return jax.ShapeDtypeStruct(
            aval.shape, aval.dtype, sharding=aval.sharding, weak_type=aval.weak_type
        )

    def placed(x: jax.Array) -> NamedSharding:
        given = _named_sharding(x)
        return NamedSharding(mesh, given.spec if given else PartitionSpec())

    with jax.set_mesh(None), jax.sharding.use_abstract_mesh(traced_on), warnings.catch_warnings():
        if nnx.holds_node(args):  # A module's unchanged variables are no results here.
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        staged = stage(fun, args, {}, scoped=True)
        program = staged.jaxpr

        def estimated(*arrays: jax.Array) -> list[jax.Array]:
            return jax.core.eval_jaxpr(program.jaxpr, program.consts, *arrays)

        traced = jax.jit(
            estimated,
            in_shardings=tuple(map(placed, staged.inputs)),
            donate_argnums=[i for i, owner in enumerate(staged.positions()) if owner in donated],
            keep_unused=True,
        ).trace(*map(typed, staged.inputs))
        # JAX would lower for the devices of an explicit mesh, which may be this machine's.
        absent = "tpu" if devices[0].platform == "tpu" else "cuda"
        lowered = traced.lower(
            lowering_platforms=None if devices[0] in jax.devices() else (absent,)
        )
    module = lowered.compiler_ir("stablehlo")
    if module is not None:
        _annotate_operand_types(module)
    return lowered


def _annotate_operand_types(module: ir.Module) -> None:
    """Writes each product's operand types into its name, which the compiler carries along."""

    def annotate(op: ir.Operation) -> ir.WalkResult:
        if op.name in _PRODUCTS:
            types = (str(ir.RankedTensorType(x.type).element_type) for x in op.operands)
            suffix = f"<{','.join(types)}>"
            # A product that absorbs the transpose after it may take that one's name.
            users = (use.owner for use in op.results[0].uses)
            for named in (op, *(user for user in users if user.name == "stablehlo.transpose")):
                named.location = _renamed(named.location, suffix)
        return ir.WalkResult.ADVANCE

    with module.context:
        module.operation.walk(annotate)


def _renamed(location: ir.Location, suffix: str) -> ir.Location:
    name, child = getattr(location, "name_str", ""), getattr(location, "child_loc", location)
    if name.endswith(":"):  # This location holds the primitive's type, and its child the name.
        return ir.Location.name(name, _renamed(child, suffix))
    return ir.Location.name(name + suffix, child)


def requested_types(op: Instruction) -> tuple[str, str] | None:
    """The operand types that a compiled product had before the compiler saw it."""
    found = _ANNOTATION.search(op.op_name)
    if not found:
        return None
    left, right = (re.sub("^ui", "u", re.sub("^i", "s", t.lower())) for t in found.groups())
    return dtype_name(left), dtype_name(right)


def without_annotation(op_name: str) -> str:
    return _ANNOTATION.sub("", op_name)
