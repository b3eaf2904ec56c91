"""Distilling a plan into a small network."""

import numpy as np
from scipy.optimize import minimize

from reflectrl.policies.linear import LinearForm
from reflectrl.policies.mlp import LEAK
from reflectrl.policy_search.proposers.model_based.values import DistillationSet

SOFTNESS = 0.1  # errors beyond its root count by their size, not their square: a plan has stray actions
DECAY = 1e-5
ITERATIONS = 200


def distil(form: LinearForm, examples: DistillationSet, random: np.random.Generator) -> np.ndarray:
    """Parameters, in the units of the set."""
    start = random.normal(0, 0.5, form.size)
    fit = minimize(loss, start, (form, examples), "L-BFGS-B", jac=True, options={"maxiter": ITERATIONS})
    return np.asarray(fit.x)


def loss(params: np.ndarray, form: LinearForm, examples: DistillationSet) -> tuple[float, np.ndarray]:
    """With its gradient."""
    layers, (states, actions, weights) = form.layers(params), examples
    inner = states @ layers.hidden_weights + layers.hidden_bias
    slopes = np.where(inner > 0, 1.0, LEAK)
    hidden = inner * slopes
    errors = states @ layers.weights + layers.bias + hidden @ layers.output_weights - actions
    errors[(np.abs(actions) == 1) & (errors * actions > 0)] = 0  # past a limit, the action is the limit
    sizes = np.sqrt(errors**2 + SOFTNESS)
    by_output = errors / sizes * weights[:, None]
    by_inner = by_output @ layers.output_weights.T * slopes
    parts = states.T @ by_output, by_output.sum(axis=0), states.T @ by_inner, by_inner.sum(axis=0), hidden.T @ by_output
    gradient = np.concatenate([part.ravel() for part in parts]) + 2 * DECAY * params
    return float(weights @ sizes.sum(axis=1) + DECAY * params @ params), gradient
