"""Fits a neural ODE to a damped pendulum with Diffrax, in float32 and in mixed precision.

Run it with `python -m examples.neural_ode`.

It trains with fixed steps, whose matmuls run in the policy's format. It then solves the trained
model with adaptive steps. Such a solver would read rounding noise as its own error, so `autocast`
leaves its matmuls in float32, and it takes as many steps as it does without `autocast`.
"""

import argparse
import dataclasses

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jmp_scale as jms

WIDTH, BATCH, DURATION = 64, 64, 2.0
TIGHT, LOOSE = 1e-6, 1e-3
Params = dict[str, jax.Array]
Data = tuple[jax.Array, jax.Array]  # Where paths start and end, as an angle and a velocity.


def pendulum(t: float, y: jax.Array, _: None) -> jax.Array:
    angle, velocity = y.T
    return jnp.stack([velocity, -jnp.sin(angle) - 0.1 * velocity], -1)


def init() -> Params:
    rng = np.random.default_rng(0)
    shapes = {"first": (2, WIDTH), "hidden": (WIDTH, WIDTH), "last": (WIDTH, 2)}
    return {name: jnp.asarray(rng.normal(0, s[0] ** -0.5, s)) for name, s in shapes.items()}


def network(t: float, y: jax.Array, params: Params) -> jax.Array:
    """The learned vector field: a plain float32 model."""
    return jnp.tanh(jnp.tanh(y @ params["first"]) @ params["hidden"]) @ params["last"]


def solve_fixed(term: diffrax.ODETerm, starts: jax.Array, params: Params | None) -> jax.Array:
    """Takes eight equal steps, so rounding cannot change the amount of work."""
    solution = diffrax.diffeqsolve(
        term, diffrax.Bosh3(), 0, DURATION, DURATION / 8, starts, params, max_steps=8
    )
    return solution.ys[-1]


def solve_adaptive(params: Params, starts: jax.Array, tolerance: float) -> diffrax.Solution:
    return diffrax.diffeqsolve(
        diffrax.ODETerm(network),
        diffrax.Tsit5(),
        t0=0,
        t1=DURATION,
        dt0=0.1,
        y0=starts,
        args=params,
        stepsize_controller=diffrax.PIDController(rtol=tolerance, atol=tolerance),
        max_steps=100_000,
    )


def loss_fn(params: Params, batch: Data) -> jax.Array:
    return jnp.mean((solve_fixed(diffrax.ODETerm(network), batch[0], params) - batch[1]) ** 2)


def fit(policy: str, steps: int, batch: Data) -> tuple[Params, list[float]]:
    tx = jms.with_loss_scale(optax.adamw(optax.cosine_decay_schedule(3e-3, steps)))
    mixed_loss = jms.autocast(loss_fn, policy)

    @jax.jit
    def step(
        params: Params, state: optax.OptState, batch: Data
    ) -> tuple[Params, optax.OptState, jax.Array]:
        loss, grads = jms.value_and_scaled_grad(mixed_loss, state)(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    params = init()
    state, losses = tx.init(params), []
    for _ in range(steps):
        params, state, loss = step(params, state, batch)
        losses.append(float(loss))
    return params, losses


@dataclasses.dataclass
class Results:
    losses: dict[str, list[float]]  # By policy.
    solver_steps: dict[tuple[str, float], int]  # By policy and tolerance.


def main(small: bool = False) -> Results:
    starts = jnp.asarray(np.random.default_rng(0).uniform(-1.5, 1.5, (BATCH, 2)))
    batch = starts, solve_fixed(diffrax.ODETerm(pendulum), starts, None)
    results, trained = Results({}, {}), {}

    print("Training with fixed steps:")
    for policy in ("mixed", "float32"):
        trained[policy], losses = fit(policy, 50 if small else 1000, batch)
        results.losses[policy] = losses
        print(f"{policy:8} loss {losses[0]:.3g} -> {losses[-1]:.3g}")

    print("Solving one trained model with adaptive steps:")
    exact = None
    for policy in ("float32", "mixed"):
        solve = jax.jit(jms.autocast(solve_adaptive, policy))
        for tolerance in (TIGHT, LOOSE):
            solution = solve(trained["mixed"], starts, tolerance)
            exact = solution.ys if exact is None else exact
            count = results.solver_steps[policy, tolerance] = int(solution.stats["num_steps"])
            print(
                f"{policy:8} tolerance {tolerance:.0e}: {count:5} steps, "
                f"ends within {jnp.abs(solution.ys - exact).max():.1e} of the first solve"
            )
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="take only a few training steps")
    main(parser.parse_args().small)
