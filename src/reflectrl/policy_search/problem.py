"""The problem of a search, which `evaluation.problem` loads and stores."""

from reflectrl.evaluation import problem
from reflectrl.evaluation.problem import changes as changes
from reflectrl.evaluation.problem import inherit as inherit
from reflectrl.evaluation.problem import prepare as prepare
from reflectrl.policy_search.settings import SearchSettings

Problem = problem.Problem[SearchSettings]
