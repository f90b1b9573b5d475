"""Joins a recipe's forward and backward kernels into one differentiable function."""

import functools

import jax

from kernels import backends
from kernels.backends import xla
from kernels.block import Arrays, Kernel, Operands, vary_together
from kernels.recipe import Recipe


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def apply(recipe: Recipe, implementation: str, interpret: object, operands: Operands) -> Arrays:
    """Computes `recipe.outputs` on the back end that `implementation` names."""
    operands = vary_together(operands)
    forward = Kernel(f'{recipe.name}_forward', recipe.forward, recipe.outputs)
    if implementation == 'reference':
        return xla.launch(forward, operands, plain=True)

    launch = functools.partial(_launch, implementation, interpret)
    saves_output = recipe.saves_output(operands.template.dtype)
    # Without an activation, x and the residual share one gradient, which is written once.
    gradient_of = {
        name: 'd_x' if name == 'residual' and recipe.activation is None else f'd_{name}'
        for name in operands.rows
    }
    vector_dtypes = {name: vector.dtype for name, vector in operands.vectors.items()}
    backward = Kernel(
        f'{recipe.name}_backward',
        recipe.backward_from_output if saves_output else recipe.backward,
        outputs=tuple(dict.fromkeys(gradient_of.values())),
        sums=tuple(f'd_{name}' for name in vector_dtypes),
    )

    def forward_rule(operands: Operands) -> tuple[Arrays, Operands]:
        results = launch(forward, operands)
        if saves_output:
            return results, Operands(results, {}, operands.seed)
        needed = {name: vector for name, vector in operands.vectors.items() if name != 'offset'}
        return results, operands._replace(vectors=needed)

    def backward_rule(saved: Operands, cotangents: Arrays) -> tuple[Operands]:
        rows = saved.rows | {f'd_{name}': value for name, value in cotangents.items()}
        grads = launch(backward, saved._replace(rows=rows))
        d_rows = {name: grads[gradient] for name, gradient in gradient_of.items()}
        d_vectors = {name: grads[f'd_{name}'].astype(to) for name, to in vector_dtypes.items()}
        return (Operands(d_rows, d_vectors, None),)

    operation = jax.custom_vjp(lambda operands: launch(forward, operands))
    operation.defvjp(forward_rule, backward_rule)
    return operation(operands)


def _launch(implementation: str, interpret: object, kernel: Kernel, operands: Operands) -> Arrays:
    """Runs a kernel. Its own derivative, for a gradient of a gradient, is that of its body."""
    run = jax.custom_jvp(
        lambda operands: backends.launch(implementation, interpret, kernel, operands)
    )
    run.defjvp(functools.partial(jax.jvp, functools.partial(xla.launch, kernel, plain=True)))
    return run(operands)
