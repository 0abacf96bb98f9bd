"""Atomic file writes."""

import errno
import os
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from secrets import token_hex
from tempfile import TemporaryDirectory, TemporaryFile

from conegauss.errors import InputError

# Signals whose default action ends the process without running `finally` blocks.
_TERMINATION_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, with the same suffix, that replaces `path` if the block succeeds.

    A symbolic link is followed, and an existing file keeps its permissions. A pipe or a device cannot be
    replaced, so it is yielded itself. A file named by its descriptor, as in /dev/stdout, is written through that.
    """
    with _report_os_error(path):
        if Path(path).exists() and not Path(path).is_file():
            yield Path(path)
            return
        if Path(path).is_file() and (descriptor := _find_descriptor(Path(path))) is not None:
            with TemporaryDirectory() as directory, open(descriptor, "wb", closefd=False) as stream:
                temporary = Path(directory, Path(path).name)
                yield temporary
                stream.write(temporary.read_bytes())
            return
        target = Path(os.path.realpath(path))
        temporary = target.with_name(f".{token_hex(8)}{Path(path).suffix}")
        with _remove_on_exit(temporary):
            temporary.touch(exist_ok=False)
            if target.exists():
                shutil.copymode(target, temporary)
            yield temporary
            with temporary.open("r+b") as written:
                os.fsync(written.fileno())
            temporary.replace(target)


def check_writable(path: str) -> None:
    """Raise the InputError that `replace_atomically` would, so that it comes before a long computation."""
    with _report_os_error(path):
        if os.path.isdir(path):
            raise InputError(f"cannot write {path}: it is a directory; name a file")
        if not os.path.isdir(directory := os.path.dirname(path) or "."):
            raise InputError(f"cannot write {path}: there is no directory {directory}; create it first")
        if os.path.exists(path) and (not os.path.isfile(path) or _find_descriptor(Path(path)) is not None):
            return
        if os.path.exists(path) and not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()


@contextmanager
def _report_os_error(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}; choose another path") from error


@contextmanager
def _remove_on_exit(path: Path) -> Iterator[None]:
    """Remove `path` when the block ends, or when a signal without a handler terminates the process."""

    def terminate(number: int, frame: object) -> None:
        path.unlink(missing_ok=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    with ExitStack() as cleanup:
        for number in _TERMINATION_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) == signal.SIG_DFL:
                cleanup.callback(signal.signal, number, signal.signal(number, terminate))
        cleanup.callback(path.unlink, missing_ok=True)
        yield


def _find_descriptor(path: Path) -> int | None:
    """Return the open descriptor that an existing path leads to. Reopening it would truncate what `>>` keeps."""
    if path.parent.resolve() == Path("/dev/fd").resolve():
        return int(path.name)
    return _find_descriptor(path.parent / path.readlink()) if path.is_symlink() else None
