"""`auto` for programs. The user's start, the model, general blocks and plain feedback begin lineages to tune."""

from contextlib import suppress
from dataclasses import replace

from reflectrl.policy_search.designs.lineages import Lineages, Memoryless
from reflectrl.policy_search.designs.search import StructureSearch
from reflectrl.policy_search.designs.simplifier import Simplifier
from reflectrl.policy_search.designs.transcription import as_program
from reflectrl.policy_search.llm.program_writer import ProgramWriter
from reflectrl.policy_search.loop import Method
from reflectrl.policy_search.methods import auto
from reflectrl.policy_search.proposer import Context
from reflectrl.programs.subset import OutsideSubset

REVISION = 5
LEAST_FOR_PLAIN = 400  # episodes; with fewer, the blocks' own linear designs must do
TABLE_TURNS = 16


def method(context: Context) -> Method:
    lineages, plain = Lineages(context), None
    for start in context.starts:
        lineages.add(start if start.policy.form.has_memory else replace(start, policy=as_program(start.policy)))
    # The simplifier gets the last part of the budget, or what is left when the others have converged.
    on_time, early = Simplifier(context, lineages.finalists), Simplifier(context, lineages.finalists, part=1.0)
    if context.protections.why_tune_only:
        return Method([on_time, lineages, early])
    if context.form.choices or context.standing.remaining >= LEAST_FOR_PLAIN:
        with suppress(OutsideSubset):
            plain = Memoryless(context, lambda own: auto.method(own).proposers[0])
    if plain and context.form.choices:  # on a finite observation, a table is far likelier to win than blocks are
        lineages.enter(plain, plain.best, TABLE_TURNS)
        plain = None
    writers = [ProgramWriter(context, lineages)] if context.adviser and not context.adviser.embedded else []
    structures = StructureSearch(context, lineages, plain)
    return Method([on_time, *writers, structures, lineages, early], guards=structures.guards)
