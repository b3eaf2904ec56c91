"""The one search loop, and what it needs: candidates, their ranking, the budget and the journal."""
