"""Reading the small text files that users write, and writing files that are never left torn."""

import json
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from reflectrl.errors import InputError

MAX_TEXT_BYTES = 1_000_000
BACKSLASH_REMEDY = "There a backslash starts an escape: put the text in single quotes, or write a path with /."
# TOML accepts "C:\temp\new.py", and reads a tab and a line end into it.
ESCAPED_PATH = re.compile(r'^[\w -]+= *"(?:[A-Za-z]:|[\w./-]*)\\[btnfr][^"\n]*\.(?:py|fmu|toml|exe)[:"]', re.MULTILINE)
TOML_REMEDIES = (  # what the parser's message and the line hold, and what to do
    ("Unescaped|hex value|Unicode", "", f"Is this a Windows path, or a formula, in double quotes? {BACKSLASH_REMEDY}"),
    ("overwrite|twice|Duplicate", "", "A key or a table is given twice. Remove one."),
    ("", "^```", "Remove the lines of backticks round the text."),
    ("", r"^[^\"'#]*[^\S \t]", "The line holds a no-break space, as text from a web page may. Type a plain one."),
    ("", r"=\s*(True|False|TRUE|FALSE)\b", "Write true and false in lower case."),
    ("", r"=\s*[-+]?(\d+,\d|\.\d|\d+\.(?!\d))", "Write numbers as 0.5 and 1000, with a digit on each side of a point."),
    ("Unterminated|Unclosed|Illegal character '.n'|Expected \"'", "", "Close each quote and bracket."),
)


def read_text(path: str | Path, max_bytes: int = MAX_TEXT_BYTES, encoding: str | None = None) -> str:
    """Read a file, with or without a byte order mark and with any line ends.

    It is UTF-8, unless the command has an `--encoding` flag and passes its value.
    """
    path = Path(path)
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path} is over the limit of {max_bytes:,} bytes. Is it the right file?")
        return path.read_text(encoding=encoding or "utf-8").removeprefix("\N{BYTE ORDER MARK}")
    except UnicodeError:
        flag = ", or give its --encoding, such as cp1252 or utf-16" if encoding else ""
        raise InputError(f"{path} is not {encoding or 'UTF-8'} text. Save it again as UTF-8{flag}.") from None
    except LookupError:
        raise InputError(f"There is no text encoding '{encoding}'. Give one such as cp1252 or utf-16.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def read_toml(path: str | Path) -> dict[str, Any]:
    """Read a TOML file. Top-level keys are matched whatever their case, and `-` equals `_`."""
    text = read_text(path)
    if found := ESCAPED_PATH.search(text):
        line = text.count("\n", 0, found.end()) + 1
        raise InputError(f"Line {line} of {path} has a Windows path in double quotes. {BACKSLASH_REMEDY}")
    try:
        table = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. {_toml_remedy(str(error), text)}") from None
    plain = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(plain) < len(table):
        raise InputError(f"{path} gives one key twice, in different spellings. Remove one.")
    return plain


def _toml_remedy(message: str, text: str) -> str:
    place = re.search(r"at line (\d+)", message)
    line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
    for in_message, in_line, remedy in TOML_REMEDIES:
        if re.search(in_message, message) and re.search(in_line, line):
            return remedy
    return 'Write each setting as key = value, with text in straight quotes: name = "oven".'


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
