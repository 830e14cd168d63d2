"""Device memory goes to another process as file descriptors, over a Unix socket.

They go one at a time: multiprocessing's own DupFd would keep them all open until they are received,
and 60 GiB has more chunks than a process may have descriptors.
"""

import contextlib
import multiprocessing
import os
import threading
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Client, Listener
from multiprocessing.reduction import recv_handle, send_handle

from torch_ops import _C


def offer(chunks: "Sequence[_C.PhysicalMemory]") -> str:
    """Returns the address at which one process of this family can collect them."""
    listener = Listener(family="AF_UNIX", authkey=multiprocessing.current_process().authkey)
    threading.Thread(target=_serve, args=(listener, chunks), daemon=True).start()
    return str(listener.address)


def _serve(listener: Listener, chunks: "Sequence[_C.PhysicalMemory]") -> None:
    connection = None
    with listener:
        while connection is None:
            with contextlib.suppress(
                multiprocessing.AuthenticationError, EOFError, ConnectionError
            ):
                connection = listener.accept()
    with connection, contextlib.suppress(EOFError, ConnectionError):  # The receiver has ended.
        connection.send([chunk.bytes for chunk in chunks])
        for chunk in chunks:
            descriptor = chunk.export_descriptor()
            try:
                send_handle(connection, descriptor, None)
            finally:
                os.close(descriptor)
            connection.recv()


def collect(address: str) -> "Iterator[_C.PhysicalMemory]":
    try:
        with Client(address, authkey=multiprocessing.current_process().authkey) as connection:
            for size_bytes in connection.recv():
                descriptor = recv_handle(connection)
                try:
                    chunk = _C.PhysicalMemory(descriptor, size_bytes)
                finally:
                    os.close(descriptor)
                connection.send(None)
                yield chunk
    except (OSError, EOFError) as error:
        raise RuntimeError(
            "GrowableTensor: its sender has to live until it is received, which is only once"
        ) from error
