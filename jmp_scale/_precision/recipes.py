"""Recipes: how each of the three products of a matmul is computed."""

import dataclasses
import enum
from collections.abc import Callable, Iterable

import jax
from jax.typing import DTypeLike

from jmp_scale._precision.formats import FORMATS, number_format
from jmp_scale._precision.quantizers import Quantizer, largest_of


class Role(enum.IntEnum):
    """The three tensors of a matmul.

    Each of its three products reads two of them, as values or cotangents, and gives the third or
    its gradient. So a product is named by the role of its result.
    """

    INPUT = 0
    WEIGHT = 1
    OUTPUT = 2


@dataclasses.dataclass(frozen=True)
class Product:
    """One matmul on rounded operands. It accumulates in float32.

    Attributes:
      name: The format, as a policy or an override names it.
      operands: The quantizers of its two operands, in the order of their roles.
      result: The dtype that it writes, before the scales are undone.
      fast_accumulation: Whether float8 units may keep their partial sums in fewer bits.
    """

    name: str
    operands: tuple[Quantizer, Quantizer]
    result: str
    fast_accumulation: bool = True

    @property
    def element(self) -> str:
        return self.operands[0].element

    @property
    def bytes(self) -> int:
        return self.operands[0].bytes


PASSES = ("forward", "input_grad", "weight_grad")


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The three products, and whether the layer before a softmax is left in bfloat16."""

    forward: Product
    input_grad: Product
    weight_grad: Product
    has_wide_head: bool = False

    @property
    def products(self) -> tuple[Product, Product, Product]:
        return self.forward, self.input_grad, self.weight_grad

    @property
    def element(self) -> str:
        """The dtype of the forward operands."""
        return self.forward.element

    @property
    def scaled(self) -> bool:
        return any(product.operands[0].group for product in self.products)

    def product(self, result: Role) -> Product:
        return (self.input_grad, self.weight_grad, self.forward)[result]

    def quantizer(self, operand: Role, result: Role) -> Quantizer:
        return self.product(result).operands[_operand_roles(result).index(operand)]

    def with_products(self, products: Iterable[Product]) -> "Recipe":
        forward, input_grad, weight_grad = products
        return Recipe(forward, input_grad, weight_grad, self.has_wide_head)

    def with_wide_result(self, result: Role = Role.OUTPUT) -> "Recipe":
        """A copy in which one product is not rounded."""
        wide = dataclasses.replace(self.product(result), result="float32")
        name = ("input_grad", "weight_grad", "forward")[result]
        return dataclasses.replace(self, **{name: wide})  # type: ignore[arg-type]

    def in_16_bits(self) -> "Recipe":
        """A copy with bfloat16 in place of anything narrower."""
        wide = PRESETS["bfloat16"].forward
        forward, input_grad, weight_grad = (wide if x.bytes == 1 else x for x in self.products)
        return Recipe(forward, input_grad, weight_grad)

    def map(self, quantizer: Callable[[Quantizer, Role], Quantizer]) -> "Recipe":
        """A copy with `quantizer(old, role)` in place of each operand's quantizer."""

        def changed(role: Role) -> Product:
            old = self.product(role)
            first, second = map(quantizer, old.operands, _operand_roles(role))
            return dataclasses.replace(old, operands=(first, second))

        return self.with_products(map(changed, (Role.OUTPUT, Role.INPUT, Role.WEIGHT)))


def _operand_roles(result: Role) -> list[Role]:
    return [role for role in Role if role != result]


def _uniform(name: str, quantizer: Quantizer, result: str, fast: bool = True) -> Recipe:
    product = Product(name, (quantizer,) * 2, result, fast)
    return Recipe(product, product, product)


def _float8(name: str, value: Quantizer, cotangent: Quantizer) -> Recipe:
    backward = Product(name, (value, cotangent), "bfloat16", fast_accumulation=False)
    return Recipe(Product(name, (value, value), "bfloat16"), backward, backward)


def _nvfp4() -> Recipe:
    value = Quantizer("float4_e2m1fn", "block", block_scale="float8_e4m3fn")
    weight = dataclasses.replace(value, is_square=True)
    cotangent = dataclasses.replace(value, is_stochastic=True)
    rotated = (dataclasses.replace(x, is_rotated=True) for x in (value, cotangent))
    forward, input_grad, weight_grad = (
        Product("nvfp4", (first, second), "bfloat16")
        for first, second in ((value, weight), (weight, cotangent), rotated)
    )
    return Recipe(forward, input_grad, weight_grad, has_wide_head=True)


_E4M3, _E5M2 = Quantizer("float8_e4m3fn", "tensor"), Quantizer("float8_e5m2", "tensor")
_ROWWISE = Quantizer("float8_e4m3fn", "row")
_MX = Quantizer("float8_e4m3fn", "block", block_scale="float8_e8m0fnu")
PRESETS = {
    recipe.forward.name: recipe
    for recipe in (
        _uniform("float32", Quantizer("float32"), "float32", fast=False),
        _uniform("float16", Quantizer("float16"), "float32"),  # A float16 result could overflow.
        _uniform("bfloat16", Quantizer("bfloat16"), "bfloat16"),
        _float8("float8_e4m3fn", _E4M3, _E5M2),
        _float8("float8_e5m2", _E5M2, _E5M2),
        _float8("float8_rowwise", _ROWWISE, _ROWWISE),
        _uniform("int8", Quantizer("int8", "row"), "bfloat16"),
        _uniform("mxfp8", _MX, "bfloat16"),
        _nvfp4(),
    )
}
FLOAT32 = PRESETS["float32"]
# The formats that are not dtypes of `FORMATS`, such as "mxfp8".
NAMED = tuple(name for name in PRESETS if name not in FORMATS)


def format_name(given: DTypeLike) -> str:
    """The canonical name of a dtype or a recipe, which may be given with `mixed_` in front."""
    given = given.removeprefix("mixed_") if isinstance(given, str) else given
    if isinstance(given, str) and given in NAMED:
        return given
    try:
        return number_format(given).name
    except ValueError as error:
        raise ValueError(f"{error} Or name a recipe: {', '.join(NAMED)}.") from None


def bits_of(name: str) -> int:
    """The bits in one element of a format, given its canonical name."""
    return jax.dtypes.itemsize_bits(PRESETS[name].element if name in NAMED else name)


def with_scaling(recipe: Recipe, always: bool, margin: int) -> Recipe:
    """Gives each scaled operand `margin` bits of headroom, and if `always`, scales float16 too."""

    def scaled(quantizer: Quantizer, _: Role) -> Quantizer:
        if quantizer.group is None and not (always and quantizer.element == "float16"):
            return quantizer
        group = quantizer.group or "tensor"
        return dataclasses.replace(quantizer, group=group, headroom=margin)

    return recipe.map(scaled)


def largest_margin(recipe: Recipe) -> int:
    """The largest headroom that leaves the forward operands a usable range."""
    return Quantizer(recipe.element).bound if largest_of(recipe.element) < 2**15 else 24
