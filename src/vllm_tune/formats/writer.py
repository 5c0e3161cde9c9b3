"""Replace all of a set of files, or none."""

import contextlib
import fcntl
import os
import signal
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from vllm_tune.errors import TuneError

INTERRUPTS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
MAX_LOCKS = 128


@contextlib.contextmanager
def locked(paths: Iterable[Path]) -> Iterator[None]:
    """Hold the folders of `paths`, so that two runs take turns. Leaves no lock file."""
    folders = {os.path.dirname(os.path.realpath(path)) for path in paths}
    # A folder that is not there yet is guarded by its nearest ancestor, and many by theirs.
    while True:
        existing = sorted({_nearest_existing(folder) for folder in folders})
        held = existing if len(existing) <= MAX_LOCKS else [os.path.commonpath(existing)]
        with contextlib.ExitStack() as stack:
            for folder in held:
                with contextlib.suppress(OSError):  # some network file systems cannot lock
                    handle = os.open(folder, os.O_RDONLY)
                    stack.callback(os.close, handle)
                    fcntl.flock(handle, fcntl.LOCK_EX)
            if existing == sorted({_nearest_existing(folder) for folder in folders}):
                yield
                return


def _nearest_existing(folder: str) -> str:
    return folder if os.path.isdir(folder) else _nearest_existing(os.path.dirname(folder))


def write_all(files: Mapping[Path, str | None]) -> None:
    """None removes a file. Symbolic links and the modes of existing files survive."""
    undo = contextlib.ExitStack()
    path = Path()
    with contextlib.ExitStack() as cleanup:
        try:
            drafts = {}
            for path, text in files.items():
                real = Path(os.path.realpath(path))
                _make_folders(real.parent, undo)
                drafts[real] = None if text is None else _draft(real, text, undo)
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, INTERRUPTS)
            cleanup.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            for path, draft in drafts.items():
                _swap(path, draft, undo, cleanup)
        except BaseException as error:
            with contextlib.suppress(OSError):
                undo.close()
            if isinstance(error, OSError):
                raise TuneError(
                    f"cannot write {path}: {error.strerror}; nothing was changed",
                    "Check the folder's permissions and free space, or choose another with -o.",
                ) from None
            raise


def _make_folders(folder: Path, undo: contextlib.ExitStack) -> None:
    if not folder.is_dir():
        _make_folders(folder.parent, undo)
        folder.mkdir(exist_ok=True)
        undo.callback(folder.rmdir)


def _sibling(path: Path, purpose: str) -> Path:
    """A fixed name, so that the next run reuses whatever a killed one left."""
    sibling = path.with_name(f".{path.name}.vllm-tune-{purpose}")
    sibling.unlink(missing_ok=True)
    return sibling


def _draft(path: Path, text: str, undo: contextlib.ExitStack) -> Path:
    if path.exists() and not path.is_file():
        raise OSError(0, "it is not a regular file")
    draft = _sibling(path, "new")
    undo.callback(draft.unlink, missing_ok=True)
    mode = 0o777 if text.startswith("#!") else 0o666
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        if path.exists():
            os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode))
        file.write(text.encode(errors="surrogateescape"))
    return draft


def _swap(
    path: Path, draft: Path | None, undo: contextlib.ExitStack, cleanup: contextlib.ExitStack
) -> None:
    if path.exists():
        backup = _sibling(path, "old")
        cleanup.callback(backup.unlink, missing_ok=True)
        try:
            os.link(path, backup)  # so that the file is never absent
        except OSError:
            path.rename(backup)
        undo.callback(backup.replace, path)
    else:
        undo.callback(path.unlink, missing_ok=True)
    if draft:
        draft.replace(path)
    else:
        path.unlink(missing_ok=True)
