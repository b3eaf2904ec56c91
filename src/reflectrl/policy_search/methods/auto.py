"""`auto`: the model, when it is due, and a numeric search propose. One race decides."""

from logging import getLogger

from reflectrl.policies.linear import LinearForm
from reflectrl.policies.table import TableForm
from reflectrl.policy_search.llm.number_writer import LlmProposer
from reflectrl.policy_search.llm.vectors import PromptTooLong
from reflectrl.policy_search.loop import Method
from reflectrl.policy_search.numeric.portfolio import Portfolio
from reflectrl.policy_search.numeric.tables import TabularPlanner
from reflectrl.policy_search.proposer import Context, Proposer

REVISION = 5


def method(context: Context) -> Method:
    form, proposers = context.form, list[Proposer]()
    if isinstance(form, TableForm):
        proposers.append(TabularPlanner(context, form))
    else:
        assert isinstance(form, LinearForm)
        proposers.append(portfolio := Portfolio(context, form))
    if context.adviser:
        try:
            proposers.insert(0, LlmProposer(context, lambda: "" if form.choices else portfolio.scales.describe()))
        except PromptTooLong:
            message = f"{form.size} parameters do not fit a prompt for {context.adviser.name}, so it is not used."
            getLogger(__name__).warning(message)
    return Method(proposers)
