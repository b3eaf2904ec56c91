"""Reading the small text files that users write, and writing files that are never left torn."""

import json
import os
import tomllib
from pathlib import Path
from typing import Any

from reflectrl.errors import InputError

MAX_TEXT_BYTES = 1_000_000


def read_text(path: str | Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Read a UTF-8 file, with or without a byte order mark and with any line ends."""
    path = Path(path)
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path} is over the limit of {max_bytes:,} bytes. Is it the right file?")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def read_toml(path: str | Path) -> dict[str, Any]:
    """Read a TOML file. Top-level keys are matched whatever their case, and `-` equals `_`."""
    try:
        table = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. Text values need straight quotes.") from None
    plain = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(plain) < len(table):
        raise InputError(f"{path} gives one key twice, in different spellings. Remove one.")
    return plain


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace `path` in one step, so that a crash or a full disk leaves the old file whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode(errors="replace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2, allow_nan=False) + "\n")
