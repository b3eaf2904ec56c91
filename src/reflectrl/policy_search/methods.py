"""Sets up a search's method, built in or the user's own: its proposers, and how their candidates are compared."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from logging import getLogger
from typing import Any

import numpy as np

from reflectrl.base.errors import InputError, RunError, describe_exception
from reflectrl.base.files import read_text
from reflectrl.policies.linear import LinearForm
from reflectrl.policies.policy import Policy
from reflectrl.policies.program import ProgramForm
from reflectrl.policies.table import TableForm
from reflectrl.policy_search.candidate import START, Candidate
from reflectrl.policy_search.llm.number_writer import ParameterWriter
from reflectrl.policy_search.llm.reflection import Reflection
from reflectrl.policy_search.llm.vectors import PromptTooLong
from reflectrl.policy_search.loop import Method
from reflectrl.policy_search.numeric.baselines import ArsSearch, CmaSearch, PlainSearch, RandomSearch
from reflectrl.policy_search.numeric.coordinates import Coordinates
from reflectrl.policy_search.numeric.tables import TabularPlanner
from reflectrl.policy_search.proposer import Batch, Context, Proposer
from reflectrl.policy_search.selection import Selection
from reflectrl.policy_search.settings import NUMERIC_METHODS, VARIANTS, OwnMethodName, SearchSettings
from reflectrl.policy_search.warm_start import OPENING_SEEDS
from reflectrl.programs.subset import OutsideSubset
from reflectrl.rollouts.scoring import SEARCH_SEEDS
from reflectrl.runs.inputs import neighbours
from reflectrl.runs.run import derive_seed
from reflectrl.runs.user_code import load_factory, split_reference

OPTIMISERS: dict[str, type[PlainSearch]] = {"random": RandomSearch, "cma": CmaSearch, "ars": ArsSearch}
LEAST_FOR_PLAIN = 400  # the fewest episodes with which a program search also runs `auto` over linear policies
TABLE_TURNS = 16  # the first turns that the search over tables gets within a program search


@dataclass
class MethodDefinition:
    """The function that sets a method up for one search, and the method's revision.

    A run resumes by replaying its journal, so the revision must rise whenever the method's decisions change.
    """

    method: Callable[[Context], Method]
    revision: int


def find_method(settings: SearchSettings) -> MethodDefinition:
    """Return the built-in method that the settings ask for."""
    if settings.method == "auto":
        return programs if settings.policy == "program" else auto
    return baseline if settings.method in NUMERIC_METHODS else papers


def _auto(context: Context) -> Method:
    """Set up `auto` for a policy without memory: a numeric search and any language model propose, and races decide."""
    from reflectrl.policy_search.numeric.portfolio import Portfolio  # imports SciPy, which is slow

    form, proposers = context.form, list[Proposer]()
    if isinstance(form, TableForm):
        proposers.append(TabularPlanner(context, form))
    else:
        assert isinstance(form, LinearForm)
        proposers.append(portfolio := Portfolio(context, form))
    if context.adviser:
        try:
            proposers.insert(0, ParameterWriter(context, lambda: "" if form.choices else portfolio.scales.describe()))
        except PromptTooLong:
            message = f"{form.size} parameters do not fit a prompt for {context.adviser.name}, so it is not used."
            getLogger(__name__).warning(message)
    return Method(proposers)


def _programs(context: Context) -> Method:
    """Set up `auto` for programs, which tunes the constants of several competing programs.

    They come from the user's start, the language model, the library of control blocks and the search without memory.
    """
    # Only a program search pays for importing these.
    from reflectrl.policy_search.designs.lineages import Lineages, Memoryless
    from reflectrl.policy_search.designs.observer import HANDICAP, has_observer
    from reflectrl.policy_search.designs.probing import Prober
    from reflectrl.policy_search.designs.search import StructureSearch
    from reflectrl.policy_search.designs.simplifier import Simplifier
    from reflectrl.policy_search.designs.transcription import as_program
    from reflectrl.policy_search.llm.program_writer import ProgramWriter

    if not any(has_observer(each.policy) for each in context.starts if each.proposer == START):
        context.objective.handicap = lambda candidate: HANDICAP * has_observer(candidate.policy)
    lineages, plain = Lineages(context), None
    for start in context.starts:
        lineages.add(start if start.policy.form.has_memory else replace(start, policy=as_program(start.policy)))
    # The simplifier gets the last part of the budget, or what is left when the others have converged.
    on_time, early = Simplifier(context, lineages.finalists), Simplifier(context, lineages.finalists, part=1.0)
    if context.protections.tune_only_reason:
        return Method([on_time, lineages, early])
    if context.form.choices or context.state.remaining >= LEAST_FOR_PLAIN:
        with suppress(OutsideSubset):
            plain = Memoryless(context, lambda own: _auto(own).proposers[0])
    if plain and context.form.choices:  # on a finite observation, a table is far likelier to win than blocks are
        lineages.enter(plain, plain.best, TABLE_TURNS)
        plain = None
    prober = Prober(context)
    writers = [ProgramWriter(context, lineages, prober)] if context.adviser and not context.adviser.embedded else []
    structures = StructureSearch(context, lineages, prober, plain)
    return Method(
        [*writers, on_time, structures, lineages, early],
        guards=structures.guards,
        without_observer=lineages.without_observer,
    )


def _baseline(context: Context) -> Method:
    """Set up `random`, `cma` or `ars`, each of which is one textbook optimiser."""
    settings = context.settings
    optimiser = OPTIMISERS[settings.method]
    return Method([optimiser(context, Coordinates(context.form, settings.projection, settings.seed))], Selection)


def _papers(context: Context) -> Method:
    """Set up R2PO, ProPS or one of their ablations: after a random warm-up, only the language model proposes."""
    proposer, calls = Reflection(context), VARIANTS[context.settings.method].calls
    seeds = calls * context.settings.rollouts
    if context.earlier and not context.settings.episodes:
        # A new stage scores its starts again, which must not cost the run any of its iterations.
        left = (context.state.plan.iterations or 0) - context.state.iteration
        context.state.make_room(OPENING_SEEDS * len(context.starts) + left * seeds)
    return Method([proposer], Selection, warm_up=proposer, calls=calls, min_seeds=seeds, stops_at_target=False)


auto = MethodDefinition(_auto, revision=5)
programs = MethodDefinition(_programs, revision=6)
baseline = MethodDefinition(_baseline, revision=2)
papers = MethodDefinition(_papers, revision=2)


MAX_UNPLAYED_BATCHES = 100  # the most empty batches in a row; they spend nothing, so the budget would never stop them


class OwnMethod:
    """A user's proposers, with the same `method` and `revision` as a built-in `MethodDefinition`.

    The revision is a hash of the proposers' code. After an edit, a run therefore continues in a new stage from its
    best candidates, and a study makes new runs.
    """

    def __init__(self, settings: SearchSettings) -> None:
        name = settings.method
        assert isinstance(name, OwnMethodName)
        self._classes = [_load_class(each) for each in name.proposers]
        self._auto = find_method(settings.model_copy(update={"method": "auto"})) if name.with_auto else None
        self.revision = derive_seed([_code_of(each) for each in name.proposers], self._auto and self._auto.revision)

    def method(self, context: Context) -> Method:
        """Return the user's proposers in the order given, followed by those of `auto` if that was asked for."""
        own = [CheckedProposer(each, context) for each in self._classes]
        auto: Method = self._auto.method(context) if self._auto else Method([])
        return replace(auto, proposers=[*own, *auto.proposers])


class CheckedProposer(Proposer):
    """Wraps a user's proposer: fills in what it may leave out, and reports its mistakes as one clear message."""

    def __init__(self, kind: type[Proposer], context: Context) -> None:
        super().__init__(context)
        self._name = kind.__name__
        self._latest_best: list[Candidate] = []  # the best candidate of its latest batch
        self._episodes_before = self._unplayed = 0
        with self._blaming_it():
            self._own = kind(context)

    def ask(self) -> Batch | None:
        with self._blaming_it():
            batch = self._own.ask()
        return self._checked_batch(batch, "ask")

    def tell(self, batch: Batch) -> Batch | None:
        self._unplayed = self._unplayed + 1 if self.context.state.episodes == self._episodes_before else 0
        if self._unplayed >= MAX_UNPLAYED_BATCHES:
            raise self._mistake(f"proposes only candidates that cannot be played: {batch.candidates[0].failure}")
        best = batch.candidates[int(self.context.scores(batch).argmax())]
        self._latest_best = [best] if best.has_score else self._latest_best
        with self._blaming_it():
            following = self._own.tell(batch)
        return self._checked_batch(following, "tell")

    def recommend(self) -> list[Candidate]:
        with self._blaming_it():
            recommended = list(self._own.recommend())
        return self._checked_candidates(recommended) or self._latest_best

    def adopt(self, incumbent: Candidate) -> None:
        with self._blaming_it():
            self._own.adopt(incumbent)

    def finalists(self) -> list[Candidate]:
        with self._blaming_it():
            offered = list(self._own.finalists())
        return self._checked_candidates(offered) + self._latest_best

    def _checked_batch(self, batch: object, source: str) -> Batch | None:
        """Return the batch that `ask` or `tell` gave, with one fresh seed if it named none."""
        if batch is None:
            return None
        if not isinstance(batch, Batch):
            raise self._mistake(f"returned a {type(batch).__name__} from `{source}`, and not a reflectrl.Batch or None")
        with self._blaming_it():
            candidates, seeds = list(batch.candidates), np.asarray(batch.seeds)
        if not candidates:
            raise self._mistake("returned a batch without candidates, where it should return None")
        seeds = seeds if seeds.size else np.array(self.context.seeds.fresh(1))
        is_shaped = seeds.ndim == 1 or (seeds.ndim == 2 and len(seeds) == len(candidates))
        # A seed outside the search's range might be one on which the result is scored.
        if not (is_shaped and all(isinstance(seed, int) and seed in SEARCH_SEEDS for seed in seeds.ravel().tolist())):
            raise self._mistake(
                "must take its seeds from context.seeds.fresh(count): one list, or one for each candidate"
            )
        batch.candidates, batch.seeds = self._checked_candidates(candidates), seeds.tolist()
        if digest := batch.digest:
            batch.digest = self._blaming_it()(digest)
        self._episodes_before = self.context.state.episodes
        return batch

    def _checked_candidates(self, candidates: list[Any]) -> list[Candidate]:
        """Return the candidates, with this proposer's name on those that have none."""
        for candidate in candidates:
            if not (isinstance(candidate, Candidate) and isinstance(candidate.policy, Policy)):
                raise self._mistake("must propose each policy as a reflectrl.Candidate(policy)")
            self._check_policy(candidate.policy)
            for each in candidate.ancestry():
                each.proposer = each.proposer or self._name
        return candidates

    def _check_policy(self, policy: Policy) -> None:
        context, form = self.context, policy.form
        if form.has_memory != (context.settings.policy == "program") and form != context.best.policy.form:
            need = "needs --policy program" if form.has_memory else "does not fit --policy program"
            raise self._mistake(f"proposed a {form.kind} policy, which {need}")
        if not form.takes(policy.params):
            allowed = f"from {form.choices[0]} to {form.choices[-1]}" if form.choices else "finite"
            raise self._mistake(f"proposed a {form.kind} policy whose parameters are not all {allowed}")
        # Ranges are enforced, since one may belong to a protection of the start.
        for constant, value in zip(
            form.constants if isinstance(form, ProgramForm) else (), policy.params, strict=False
        ):
            if not constant.low <= value <= constant.high:
                raise self._mistake(f"set {constant.name} outside its range, which `with_params` would have kept")

    @contextmanager
    def _blaming_it(self) -> Iterator[None]:
        """Report an exception in the user's code as a mistake of this proposer. An outage of the model is not one."""
        try:
            yield
        except RunError:
            raise
        except Exception as error:
            raise self._mistake(f"failed with {describe_exception(error).rstrip('.')}") from error

    def _mistake(self, what: str) -> InputError:
        return InputError(f"The proposer {self._name} {what}. Fix that, then resume the run or start it again.")


def _load_class(given: type | str) -> type[Proposer]:
    kind: object = load_factory(given) if isinstance(given, str) else given
    if not (isinstance(kind, type) and issubclass(kind, Proposer)):
        name = getattr(kind, "__name__", given)
        raise InputError(f"{name} is not a proposer. Define it as `class {name}(reflectrl.Proposer)`.")
    return kind


def _code_of(given: type | str) -> list[str]:
    """Return the text that defines a proposer: its file with the modules beside it, or a class with its bases."""
    if isinstance(given, str):
        path, name = split_reference(given)
        source = read_text(path)
        return [name, source, *(text for _, text in neighbours(source, path).values())]
    code = []
    for kind in (each for each in given.__mro__ if each not in Proposer.__mro__):
        # Classes that a loop makes share their source, and differ only in attributes such as a step size.
        plain = {
            key: each for key, each in vars(kind).items() if isinstance(each, int | float | str) and key[:2] != "__"
        }
        code += [kind.__name__, repr(plain)]
        with suppress(OSError, TypeError):  # a class typed at a prompt has no source
            code.append(inspect.getsource(kind))
    return code
