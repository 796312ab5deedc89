"""`conv_general_dilated`."""

import dataclasses
import math

from jmp_scale._jaxpr.walk import Eqn, aval_of, size
from jmp_scale._matmul.ops.dot import Names, Sizes, length
from jmp_scale._precision.quantizers import Quantizer
from jmp_scale._precision.recipes import Product, Recipe, Role


def sizes(eqn: Eqn) -> Sizes:
    kernel, numbers = eqn.invars[1], eqn.params["dimension_numbers"]
    features = max(length(aval_of(kernel).shape, numbers.rhs_spec[:1]), 1)
    groups = eqn.params["feature_group_count"] * eqn.params["batch_group_count"]
    rows = size(eqn.outvars[0]) // features
    return Sizes(groups, rows, size(kernel) // features, features // groups)


def names(eqn: Eqn) -> Names:
    return (), (), ()


def adapt(recipe: Recipe, eqn: Eqn, left: Role) -> Recipe:
    """Gives each product a result in its operands' dtype, with scales so that it cannot overflow.

    cuDNN writes the dtype that it reads. Asked for a wider result, XLA would widen the operands.
    """
    _, rows, depth, columns = sizes(eqn)
    window = length(aval_of(eqn.invars[1]).shape, eqn.params["dimension_numbers"].rhs_spec[2:])
    # How many terms each product sums, by the role of its result.
    terms = {left: columns * window, Role(1 - left): rows, Role.OUTPUT: depth}

    def bounded(quantizer: Quantizer, role: Role) -> Quantizer:
        longest = max(1, *(count for result, count in terms.items() if result != role))
        limit = Quantizer(quantizer.element).bound
        headroom = limit - math.floor((limit - math.log2(longest)) / 2)
        return dataclasses.replace(
            quantizer, group="tensor", headroom=max(headroom, quantizer.headroom)
        )

    def narrowed(product: Product, scaled: Product) -> Product:
        is_narrow = product.result == product.element
        return product if is_narrow else dataclasses.replace(scaled, result=product.element)

    return recipe.with_products(map(narrowed, recipe.products, recipe.map(bounded).products))
