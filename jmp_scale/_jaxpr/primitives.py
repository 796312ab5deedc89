"""The names of the JAX primitives and parameters that this package reads.

`assumptions.py` checks them against the installed JAX.
"""

from jax.extend import core


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


BLOCK_SCALED_DOT = "__op$block_scaled_dot"  # XLA's call behind `jax.nn.scaled_matmul`.
DOT, CONVOLUTION, RAGGED_DOT = "dot_general", "conv_general_dilated", "ragged_dot_general"
MATMULS = frozenset({DOT, CONVOLUTION, RAGGED_DOT})
GATHER = "gather"
EXPAND = "expand_quantized"  # Ours. Its first operand holds the codes, and stands for the weight.
# These multiply matrices, or may, in code that no jaxpr shows.
EXPORTED = "call_exported"
FOREIGN = names("bcoo_dot_general bcsr_dot_general scaled_dot noinline") | {EXPORTED}

JIT, SCAN, WHILE, COND, REMAT, SHARD_MAP = "jit", "scan", "while", "cond", "remat2", "shard_map"
CLOSED_CALL = core.primitives.closed_call_p.name  # Newer JAX calls it "eval_jaxpr".
CUSTOM_JVP, CUSTOM_VJP = "custom_jvp_call", "custom_vjp_call"
CUSTOM_RULES = frozenset({CUSTOM_JVP, CUSTOM_VJP})
# Each of these has one body, which runs once on the equation's operands.
CALLS = CUSTOM_RULES | {JIT, CLOSED_CALL, REMAT, SHARD_MAP}
LOOPS = frozenset({SCAN, WHILE})
CHECKPOINT_NAME = "name"
HIGH_LEVEL = "call_hi_primitive"
PALLAS, CUDNN_ATTENTION = "pallas_call", "dot_product_attention_fwd_wrapper"

# The primitives whose bodies can be rewritten, with the parameters that hold those bodies.
BODY_PARAMS = {
    JIT: ("jaxpr",),
    CLOSED_CALL: ("call_jaxpr",),
    SCAN: ("jaxpr",),
    WHILE: ("cond_jaxpr", "body_jaxpr"),
    COND: ("branches",),
    REMAT: ("jaxpr",),
    SHARD_MAP: ("jaxpr",),
    CUSTOM_JVP: ("call_jaxpr",),
    CUSTOM_VJP: ("call_jaxpr",),
}

# The sets below need not be complete. A primitive that they lack is handled more cautiously.

# These read a part of their first operand.
SLICES = names("slice dynamic_slice split unstack")
# These only move or cast the values of their first operand.
MOVES = (SLICES | {EXPAND}) | names(
    """transpose reshape squeeze broadcast_in_dim rev tile convert_element_type copy name
    stop_gradient pvary reshard sharding_constraint"""
)
SUMS = names("add add_any sub neg")
REDUCTIONS = names("reduce_sum reduce_max reduce_min reduce_and reduce_or")
CHOICES = names("top_k approx_top_k sort argmax argmin")
EXPONENTIALS = names("exp exp2")
COMPARISONS = names("eq ne lt le gt ge")
ALONG_AXES = REDUCTIONS | {"argmax", "argmin"}
REARRANGEMENTS = names("broadcast_in_dim transpose reshape squeeze slice")
ELEMENTWISE = (
    SUMS
    | COMPARISONS
    | names(
        """convert_element_type copy stop_gradient pvary sharding_constraint mul div rem max min
        clamp select_n abs sign floor ceil round square sqrt rsqrt cbrt pow integer_pow exp exp2
        expm1 log log1p tanh logistic erf erfc sin cos one_minus_square is_finite and or not xor
        shift_left shift_right_logical shift_right_arithmetic reduce_precision"""
    )
)
# A compiler fuses these into the kernel that reads them.
FUSIBLE = MOVES | ELEMENTWISE | names("concatenate stack pad gather iota bitcast_convert_type")
# These functions of JAX's have a derivative rule only to say that subtracting the maximum changes
# nothing, so their bodies can be differentiated in the rule's place.
LOGSUMEXP = "_logsumexp_impl"
SHIFTED_SUMS = frozenset({"_softmax", LOGSUMEXP})
