"""What a worker process runs."""

import os
from contextlib import suppress
from multiprocessing.connection import Connection

from reflectrl.errors import RunError
from reflectrl.rollouts.stepping import InProcess
from reflectrl.rollouts.workers.parcel import Undeliverable, unpack


def serve(channel: int, pulse: int) -> None:
    """Make the environment, then answer each request. A byte on `pulse` marks the start of every episode."""
    for descriptor in (channel, pulse):
        os.set_inheritable(descriptor, False)
    connection = Connection(channel)
    try:
        backend = InProcess(*unpack(connection.recv()), on_episode=lambda: os.write(pulse, b"."))
    except Undeliverable as error:
        return connection.send(str(error))
    with suppress(EOFError, ConnectionError):
        connection.send(None)
        while True:
            method, *arguments = connection.recv()
            try:
                connection.send(getattr(backend, method)(*arguments))
            except RunError as error:
                connection.send(error)
    backend.close()
