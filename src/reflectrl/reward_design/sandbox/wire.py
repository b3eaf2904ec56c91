"""Messages between the two processes: a line of JSON, then raw arrays. Nothing is pickled."""

import json
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

MAX_HEADER_BYTES = 1_000_000


def send(pipe: IO[bytes], facts: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    layout = {name: [array.dtype.name, array.shape] for name, array in arrays.items()}
    pipe.write(json.dumps([facts, layout]).encode() + b"\n")
    for array in arrays.values():
        pipe.write(np.ascontiguousarray(array).data)
    pipe.flush()


def receive(pipe: IO[bytes]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Raise `EOFError` if the other process has gone."""
    header = pipe.readline(MAX_HEADER_BYTES)
    if not header.endswith(b"\n"):
        raise EOFError
    facts, layout = json.loads(header)
    arrays = {}
    for name, (dtype, shape) in layout.items():
        size = np.dtype(dtype).itemsize * int(np.prod(shape))
        content = pipe.read(size)
        if len(content) < size:
            raise EOFError
        arrays[name] = np.frombuffer(content, dtype).reshape(shape)
    return facts, arrays
