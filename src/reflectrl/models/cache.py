"""Where the small models that the demos build are kept."""

import os
from pathlib import Path


def cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "reflectrl")
    folder.mkdir(parents=True, exist_ok=True)
    return folder
