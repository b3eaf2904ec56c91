"""The base class of settings.

One settings class is the only definition of a job's options. It gives the defaults, the command's flags, the keyword
arguments of the public function, and the configuration that is stored in the run folder.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, PlainSerializer, ValidationError

from reflectrl.base.errors import InputError, nearest

PYTHON_OBJECT = "python:"


@dataclass(frozen=True)
class Accepts:
    """Marks an `Annotated` setting with the type that a caller may pass, where that differs from the stored type.

    `annotation` is source text, which may use the names that `reflectrl.api` imports or defines.
    """

    annotation: str


def _resolve_file_reference(value: Any) -> Any:
    """Make a file's path absolute, so that the run resumes from any directory."""
    if isinstance(value, Path):
        return str(value.expanduser().resolve())
    if not isinstance(value, str):
        return value
    file, _, attribute = value.rpartition(":")
    if file.endswith(".py"):
        return f"{Path(file).expanduser().resolve()}:{attribute}"
    if Path(value).suffix and Path(value).expanduser().is_file():
        return str(Path(value).expanduser().resolve())
    return value


def name_of(value: Any) -> Any:
    """Return a setting as it is recorded. Of an object only the name is kept, since its repr could hold a key."""
    if value is None or isinstance(value, str):
        return value
    return PYTHON_OBJECT + getattr(value, "__name__", type(value).__name__)


# Text on the command line; in Python also a live object, which `resume` must then be given again.
Reference = Annotated[Any, BeforeValidator(_resolve_file_reference), PlainSerializer(name_of)]
TaskReference = Annotated[Reference, Accepts("str | Path | Environment | Callable[..., Environment]")]
AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]


class Settings(BaseModel):
    """Immutable, validated settings. A field's description is its help text and its entry in the reference."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True)

    @classmethod
    def parse(cls, /, **values: Any) -> Self:
        """Validate `values` and return the settings. The first fault is raised as an `InputError`."""
        for key in values:
            if key not in cls.model_fields:
                raise InputError(f"Unknown setting '{key}'. {nearest(key, cls.model_fields)}")
        try:
            return cls(**values)
        except ValidationError as error:
            fault = error.errors()[0]
            name = ".".join(map(str, fault["loc"]))
            message = fault["msg"].removeprefix("Value error, ").rstrip(".")
            if fault["type"] == "missing":
                raise InputError(f"The setting '{name}' is missing. Add it.") from None
            # The value is not echoed: it could be a key.
            raise InputError(f"Bad value for '{name}': {message}." if name else f"{message}.") from None
