"""A lock between processes, which the system releases if its holder dies."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for the other holders of `path`. The lock is on a neighbour, since saves replace `path`.

    Where no lock can be had, the body runs without one: a save that fails would lose more.
    """
    target = Path(os.path.realpath(path))
    neighbour = target.with_name(f".{target.name}.lock")
    try:
        file = _acquire(neighbour)
    except OSError:
        file = None
    try:
        yield
    finally:
        if file is not None:
            with file, suppress(OSError):  # Windows keeps a file that is open
                neighbour.unlink()


def _acquire(path: Path) -> BinaryIO:
    while True:
        file = path.open("ab")
        try:
            with suppress(OSError):  # for the other users of a shared folder
                path.chmod(0o600 | path.parent.stat().st_mode & 0o066)
            _wait_for(file)
            # The last holder removes the file, and a lock on that one would exclude nobody.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    return file
        except BaseException:
            file.close()
            raise
        file.close()


def _wait_for(file: BinaryIO) -> None:
    if sys.platform == "win32":
        import msvcrt

        while True:
            try:
                msvcrt.locking(file.fileno(), msvcrt.LK_LOCK, 1)
                break
            except OSError as error:
                if error.errno != errno.EDEADLOCK:  # it gives up after ten seconds
                    raise
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX)
