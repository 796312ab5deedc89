"""Parsing the text of a compiled XLA program."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator

from jmp_scale._common.frames import is_users

_NAME = r"%([\w.\-]+)"
_COMPUTATION = re.compile(rf"(ENTRY )?{_NAME} .*\{{$")
_INSTRUCTION = re.compile(rf"\s+(ROOT )?{_NAME} = (.*?) ([a-z][\w\-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"\b([a-z]\w*)\[([\d,<=]*)\](\{[^}]*\})?")
_FAMILIES = {"f": "float", "bf": "bfloat", "s": "int", "u": "uint", "c": "complex"}


def dtype_name(element: str) -> str:
    """NumPy's name for one of XLA's element types: `f8e4m3fn` is `float8_e4m3fn`."""
    found = re.fullmatch(r"(bf|[fsuc])(\d+)(\w*)", element)
    if not found:
        return "bool" if element == "pred" else element
    return f"{_FAMILIES[found[1]]}{found[2]}_{found[3]}".rstrip("_")


def bits(dtype: str) -> int:
    width = re.search(r"\d+", dtype)
    return int(width[0]) if width else 8 * (dtype == "bool")


@dataclasses.dataclass(frozen=True)
class Array:
    dtype: str
    shape: tuple[int, ...]
    layout: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.ceil(self.size * bits(self.dtype) / 8)


@dataclasses.dataclass(eq=False)
class Instruction:
    """One line of HLO. `results` are the arrays in its result, with any tuples flattened."""

    name: str
    opcode: str
    results: tuple[Array, ...]
    arguments: str  # What its parentheses hold: operands, a constant or a parameter's number.
    attributes: str
    operands: list["Instruction"] = dataclasses.field(default_factory=list, repr=False)
    users: list["Instruction"] = dataclasses.field(default_factory=list, repr=False)

    def find(self, pattern: str) -> str | None:
        """The first group of `pattern` in the attributes."""
        found = re.search(pattern, self.attributes)
        return found[1] if found else None

    @property
    def call_target(self) -> str:
        """The library function of a custom call."""
        return self.find(r'custom_call_target="([^"]*)"') or ""

    @property
    def op_name(self) -> str:
        """JAX's name stack, ending in the primitive."""
        return self.find(r'op_name="((?:[^"\\]|\\.)*)"') or ""


@dataclasses.dataclass(frozen=True)
class Computation:
    instructions: list[Instruction]
    root: Instruction

    @functools.cached_property
    def parameters(self) -> list[Instruction]:
        found = (op for op in self.instructions if op.opcode == "parameter")
        return sorted(found, key=lambda op: int(op.arguments))


class Module:
    """A program's computations, and the source lines of its instructions."""

    def __init__(self, text: str) -> None:
        self._computations: dict[str, Computation] = {}
        self._lines = _user_lines(text)
        lines = iter(text.splitlines())
        for line in lines:
            head = _COMPUTATION.match(line)
            if head:
                self._computations[head[2]] = _computation(lines)
                if head[1]:
                    self.entry = self._computations[head[2]]
        if not hasattr(self, "entry"):
            raise RuntimeError("This backend gives no HLO text to read. Name a target instead.")

    def called(self, op: Instruction, *attributes: str) -> list[Computation]:
        """The computations that `op` names under any of those attributes."""
        found = (op.find(rf"\b{role}=(\{{[^}}]*|\S+)") or "" for role in attributes)
        return [self._computations[name] for name in re.findall(_NAME, " ".join(found))]

    def fused(self, op: Instruction) -> Iterator[Instruction]:
        """`op` and, if it is a fusion, everything in it."""
        yield op
        for body in self.called(op, "calls"):
            for inner in body.instructions:
                yield from self.fused(inner)

    def source(self, op: Instruction) -> str | None:
        """The innermost line of the user's code that `op` came from."""
        return self._lines.get(int(op.find(r"stack_frame_id=(\d+)") or 0))


def _computation(lines: Iterator[str]) -> Computation:
    ops: dict[str, Instruction] = {}
    root = last = None
    for line in lines:
        if re.fullmatch(r"\}(, execution_thread=.*)?", line) and root:
            break
        found = _INSTRUCTION.match(line)
        if not found:
            if last:  # A Pallas kernel's attributes run over several lines.
                last.attributes += line
            continue
        is_root, name, shape, opcode, arguments, attributes = found.groups("")
        results = tuple(
            Array(dtype_name(element), tuple(map(int, re.findall(r"\d+", sizes))), layout)
            for element, sizes, layout in _ARRAY.findall(shape)
        )
        last = ops[name] = Instruction(name, opcode, results, arguments, attributes)
        last.operands = [ops[operand] for operand in re.findall(_NAME, arguments)]
        for operand in dict.fromkeys(last.operands):
            operand.users.append(last)
        root = last if is_root else root
    if root is None:
        raise RuntimeError("The compiled program's text has a form that this release cannot read.")
    return Computation(list(ops.values()), root)


def _user_lines(text: str) -> dict[int, str | None]:
    """Maps each stack frame in a module's header to its innermost line of user code."""

    def rows(title: str) -> list[str]:
        found = re.search(rf"^{title}\n((?:\d+ .*\n)+)", text, re.MULTILINE)
        return [row.partition(" ")[2] for row in found[1].splitlines()] if found else []

    def field(row: str, name: str) -> int:
        return int(re.findall(rf"\b{name}=(\d+)", row)[0])

    files = [_unescape(row[1:-1]) for row in rows("FileNames")]
    places = [
        (files[field(r, "file_name_id") - 1], field(r, "line")) for r in rows("FileLocations")
    ]
    frames = rows("StackFrames")
    lines: dict[int, str | None] = {}
    for number, row in enumerate(frames, 1):
        file, line = places[field(row, "file_location_id") - 1]
        # The first frame has no parent, so its entry shows how far the numbering is shifted.
        parent = field(row, "parent_frame_id") - field(frames[0], "parent_frame_id")
        lines[number] = f"{file}:{line}" if is_users(file) else lines.get(parent)
    return lines


def _unescape(text: str) -> str:
    """Undoes C's escapes, in which XLA spells the bytes of a name that is not ASCII."""
    return text.encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")
