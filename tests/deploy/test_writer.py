"""What the writer keeps, and what it counts as part of a conversion."""

import errno
import fcntl
import os
import signal
from pathlib import Path

import pytest
from support import MULTI_NODE, rendering, snapshot, write

from vllm_tune.errors import TuneError
from vllm_tune.formats import sets, writer


def test_a_left_over_file_that_was_edited_is_not_deleted(cli):
    cli("convert -o out", write("r.json", MULTI_NODE))
    edited = Path("out/worker-1/config.yml")
    write(edited, text := edited.read_text() + "max-num-seqs: 7\n")
    assert cli("convert -o out", write("r.json", rendering())).status == 0
    assert (edited.read_text(), os.path.exists("out/head")) == (text, False)


def test_a_new_file_has_the_usual_mode_and_a_script_can_be_run():
    before = os.umask(0o002)
    try:
        writer.write_all({Path("a"): "text", Path("b"): b"#!/bin/sh\n"})
    finally:
        os.umask(before)
    assert [Path(name).stat().st_mode & 0o7777 for name in "ab"] == [0o664, 0o775]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
def test_a_file_keeps_its_owner_and_group():
    os.chown(write("a", "old"), 1234, 5678)
    writer.write_all({Path("a"): "new"})
    assert (os.stat("a").st_uid, os.stat("a").st_gid) == (1234, 5678)


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("failure", [OSError(errno.EIO, "I/O error"), KeyboardInterrupt()])
def test_a_late_failure_undoes_every_kind_of_change(monkeypatch, has_links, failure):
    def refuse(*_):
        raise PermissionError

    def replace(draft, path):
        if draft.name == ".last.vllm-tune-new":
            raise failure
        os.replace(draft, path)

    write("changed", "old"), write("removed", "old")
    before = snapshot()
    monkeypatch.setattr(Path, "replace", replace)
    monkeypatch.setattr(os, "link", os.link if has_links else refuse)
    files = {"changed": "new", "removed": None, "absent": None, "a/b/made": "new", "last": "new"}
    with pytest.raises(TuneError if isinstance(failure, OSError) else KeyboardInterrupt):
        writer.write_all({Path(name): text for name, text in files.items()})
    assert snapshot() == before
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, ())


def test_what_is_not_a_regular_file_is_not_replaced():
    os.mkfifo("pipe")
    with pytest.raises(TuneError, match="not a regular file"):
        writer.write_all({Path("pipe"): "text"})


@pytest.mark.parametrize(("folders", "held"), [(2, "top/0"), (writer.MAX_LOCKS + 1, "top")])
def test_a_lock_keeps_other_runs_out_and_leaves_nothing(folders, held):
    with writer.locked(Path(f"top/{n}/file") for n in range(folders)):
        handle = os.open(held, os.O_RDONLY)
        with pytest.raises(BlockingIOError):
            fcntl.flock(handle, fcntl.LOCK_SH | fcntl.LOCK_NB)
        os.close(handle)
    assert snapshot() == {}


def test_a_copy_of_a_generated_file_is_no_member_of_the_conversion(cli):
    cli("convert -o out", write("r.json", rendering()))
    for copy in ("out/before.yml", "out/archive/config.yml"):
        write(copy, Path("out/config.yml").read_text())
    Path("out/binary.yml").write_bytes(b"\xff\x00\xfe")
    found = sets.members(Path("out"), skipped=[Path("out/env.sh")])
    assert [path for path, _, _ in found] == [Path("out/config.yml")]


def test_tidying_leaves_the_drafts_of_another_conversion(cli):
    for folder in ("out", "out/other"):
        cli(f"convert -o {folder}", write("r.json", rendering()))
        write(f"{folder}/.config.yml.vllm-tune-new", Path(folder, "config.yml").read_text())
    os.mkdir("out/emptied"), os.mkdir("out/users"), os.mkdir("beside")
    sets.tidy(Path("out"), [Path("out"), Path("out/emptied"), Path("beside")])
    assert sorted(os.listdir("out")) == ["config.yml", "env.sh", "other", "users"]
    assert (len(writer.unfinished(Path("out/other"))), os.path.isdir("beside")) == (1, True)
