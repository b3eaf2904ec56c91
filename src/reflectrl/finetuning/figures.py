"""The figures that the progress display, the summary and the report share."""

from collections import Counter

SHARES = {
    "success": ("solved", "first_tries"),
    "hinted_success": ("hinted_solved", "hinted"),
    "flat_groups": ("flat_groups", "groups"),
    "valid_reflections": ("valid_reflections", "reflections"),
    "retries_helped": ("retries_helped", "retries"),
}


def rates(counts: Counter[str]) -> dict[str, float | None]:
    """Each share, or None where there was nothing to count."""
    return {name: counts[part] / counts[whole] if counts[whole] else None for name, (part, whole) in SHARES.items()}
