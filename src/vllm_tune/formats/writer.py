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
    folders = sorted({os.path.dirname(os.path.realpath(path)) for path in paths})
    # A process may hold few files open, so many folders are guarded by their common ancestor.
    held = folders if len(folders) <= MAX_LOCKS else [os.path.commonpath(folders)]
    with contextlib.ExitStack() as stack:
        for folder in held:
            # Some network file systems cannot lock, and write_all reports a folder it cannot make.
            with contextlib.suppress(OSError):
                while not _lock(Path(folder), stack):
                    pass
        yield


def _lock(folder: Path, stack: contextlib.ExitStack) -> bool:
    """False if a run that failed has removed the folder meanwhile."""
    made = contextlib.ExitStack()
    _make_folders(folder, made)
    with contextlib.suppress(FileNotFoundError):
        handle = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, handle)
        stack.callback(made.close)  # what stays empty goes, while the lock is still held
        fcntl.flock(handle, fcntl.LOCK_EX)
        return os.path.samestat(os.fstat(handle), folder.stat())
    return False


def listing(folder: Path) -> list[Path]:
    """Empty for anything but a folder that we may read."""
    with contextlib.suppress(OSError):
        return [folder / name for name in sorted(os.listdir(folder))]
    return []


def unfinished(folder: Path, name: str = "") -> list[Path]:
    """The drafts and backups that a killed run left."""
    endings = (f"{name}.vllm-tune-new", f"{name}.vllm-tune-old")
    return [path for path in listing(folder) if path.name.endswith(endings)]


def write_all(files: Mapping[Path, str | bytes | None]) -> None:
    """None removes a file. Symbolic links, and the owners and modes of files, survive."""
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
        undo.callback(remove_if_empty, folder)


def remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _sibling(path: Path, purpose: str) -> Path:
    """A fixed name, so that the next run reuses whatever a killed one left."""
    sibling = path.with_name(f".{path.name}.vllm-tune-{purpose}")
    sibling.unlink(missing_ok=True)
    return sibling


def _draft(path: Path, text: str | bytes, undo: contextlib.ExitStack) -> Path:
    if path.exists() and not path.is_file():
        raise OSError(0, "it is not a regular file")
    draft = _sibling(path, "new")
    undo.callback(draft.unlink, missing_ok=True)
    data = text.encode(errors="surrogateescape") if isinstance(text, str) else text
    mode = 0o777 if data.startswith(b"#!") else 0o666
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        if path.exists():
            old = path.stat()
            for owner in (-1, old.st_uid):  # only root may give a file away, but its group is kept
                with contextlib.suppress(OSError):
                    os.fchown(file.fileno(), owner, old.st_gid)
            os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
        file.write(data)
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
