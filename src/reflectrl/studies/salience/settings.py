"""The settings of a paired replay: those of the search whose proposals it replays, and two more."""

from pydantic import Field

from reflectrl.policy_search.settings import SearchSettings


class SalienceSettings(SearchSettings):
    source: str = Field(description="The name of the search's folder, which lies beside this run's.")
    proposals: int = Field(ge=1, description="How many of its proposals to replay at most.")

    @property
    def planned_episodes(self) -> int:
        return 3 * self.proposals * self.rollouts  # the proposal and its two revisions

    @property
    def planned_calls(self) -> int:
        return 2 * self.proposals
