"""Programs for the compiled and MuJoCo back ends: machine code for each structure, called through its address.

The episode loops are compiled once and kept on disk, so a new structure costs only its own few milliseconds.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from reflectrl.policies.policy import Policy
from reflectrl.policies.program import ProgramForm
from reflectrl.programs.formulas import Assumptions, all_hold
from reflectrl.programs.llvm import STEP, MachineCode, machine_code
from reflectrl.programs.lowering.program import NotCompilable, lower
from reflectrl.rollouts.compiled.jit import inlined
from reflectrl.rollouts.compiled.network import Spaces, clipped

MAX_WORDS = 32_768  # that a step may hold; its locals lie on a thread's stack


def can_hold(policy: Policy) -> bool:
    return not policy.form.has_memory or code_of(policy) is not None


class Codes:
    """The machine code of some policies, which lasts as long as this does."""

    def __init__(self, policies: Sequence[Policy]) -> None:
        self._codes = [code_of(policy) if policy.form.has_memory else None for policy in policies]
        self.addresses = np.array([code.address if code else 0 for code in self._codes], np.int64)  # 0: not a program
        self.memory_words = max((code.memory_words for code in self._codes if code), default=0)


def code_of(policy: Policy) -> MachineCode | None:
    """None unless the policy is a program that compiles."""
    form = policy.form
    if not isinstance(form, ProgramForm) or not form.in_subset:
        return None
    constants, variants = form.values(policy.params), _variants(form)
    for assumptions, code in variants:
        if all_hold(assumptions, constants):
            return code
    variants.append(_compiled(form, constants))
    return variants[-1][1]


@lru_cache(maxsize=1024)
def _variants(form: ProgramForm) -> list[tuple[Assumptions, MachineCode | None]]:
    """What has been compiled of one structure: one variant, or one for each size that its constants have given."""
    return []


def _compiled(form: ProgramForm, constants: list[float]) -> tuple[Assumptions, MachineCode | None]:
    try:
        program = lower(form.template, form.observation.size, form.action.size, constants)
    except NotCompilable as refusal:
        return refusal.assumptions, None
    fits = sum(each.size or 1 for each in program.variables) <= MAX_WORDS
    return program.assumptions, machine_code(program) if fits else None


@inlined
def run_program(
    spaces: Spaces, address: int, params: np.ndarray, observation: np.ndarray, memory: np.ndarray, action: np.ndarray
) -> bool:
    """Fill `action`. False if the program failed, after which its memory must not be used again."""
    if _call(address, params, observation, memory, action):
        return False
    for entry in range(len(spaces.low)):
        if math.isnan(action[entry]):
            return False
        value = clipped(spaces, entry, action[entry])
        action[entry] = np.rint(value) if spaces.discrete else value
    return True


@intrinsic
def _call(typing: Any, address: Any, params: Any, observation: Any, memory: Any, action: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        arrays = zip(signature.args[1:], arguments[1:], strict=True)
        pointers = [context.make_array(kind)(context, builder, value).data for kind, value in arrays]
        return builder.call(builder.inttoptr(arguments[0], STEP.as_pointer()), pointers)

    return types.int64(address, params, observation, memory, action), generate
