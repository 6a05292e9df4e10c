"""From a working folder to an archive, and back."""

import io
import json
import os
import shutil
import subprocess
import tarfile

import pytest

from whale import InputError
from whale.api.jobs.archive import unpack
from whale.remote import limits, packing


def make(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def uploaded(folder):
    return sorted(name for name in packing.survey(folder).files if not name.endswith("ignore"))


def packed(folder):
    buffer = io.BytesIO()
    packing.write(packing.survey(folder), buffer)
    return buffer.getvalue()


TREE = [
    "a.py",
    "a.log",
    "#x",
    "a b",
    "data/x.csv",
    "data/keep.py",
    "data/raw/y.csv",
    "src/data",
    "src/b.log",
    "src/c.py",
]


@pytest.mark.skipif(not shutil.which("git"), reason="compares with Git")
@pytest.mark.parametrize("below", ["", "src"])
@pytest.mark.parametrize(
    "patterns",
    [
        "*.log\n# a.py\n\\#x\na b  \n",
        "data/",
        "/data",
        "data/\n!data/keep.py",
        "data/*\n!data/keep.py",
        "data/**\n!data/keep.py",
        "data/**\n!data/**/\n!*.csv",
        "*\n!*/\n!*.py",
        "*.csv\n!data/",
        "**/raw\nsrc/*.py\n[a-b].l?g",
        "!\n[\ntrailing\\\n[z-a]\n/\na.py",
    ],
)
def test_ignore_files_mean_what_they_do_to_git(tmp_path, patterns, below):
    make(tmp_path, {**dict.fromkeys(TREE, ""), ".gitignore": patterns, "src/.gitignore": "!b.log"})
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    command = ["git", "-c", "core.excludesFile=", "ls-files", "-z", "--others", "--exclude-standard"]
    listed = subprocess.run(command, cwd=tmp_path / below, capture_output=True, text=True, check=True).stdout
    assert uploaded(tmp_path / below) == sorted(n for n in listed.split("\0") if n and not n.endswith("ignore"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_whaleignore_overrules_gitignore(tmp_path, encoding):
    files = {".gitignore": "data/", "src/.gitignore": "!*.log", ".whaleignore": "!data/\r\n*.log\r\n".encode(encoding)}
    assert uploaded(make(tmp_path, files | {"data/x.csv": "", "src/b.log": ""})) == ["data/x.csv"]


def test_an_ignored_folder_can_itself_be_submitted(tmp_path):
    make(tmp_path, {".git/HEAD": "", ".gitignore": "scratch/", "scratch/deep/a.py": ""})
    assert uploaded(tmp_path / "scratch" / "deep") == ["a.py"]


def test_the_token_environments_and_links_to_elsewhere_stay_behind(tmp_path, monkeypatch):
    files = ["a.py", ".git/HEAD", "env/pyvenv.cfg", "env/lib.py", "__pycache__/a.pyc", "home/token", "../secret"]
    folder = make(tmp_path / "work", dict.fromkeys(files, ""))
    monkeypatch.setenv("WHALE_HOME", str(folder / "home"))
    for name, target in {"copy.py": "a.py", "out": "../secret", "loop": ".", "dead": "none", "self": "self"}.items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe")
    assert uploaded(folder) == ["a.py", "copy.py"]
    assert [note.split()[0] for note in packing.survey(folder).notes] == ["dead", "loop", "out", "self"]


def private_key(kind="OPENSSH "):
    return f"-----BEGIN {kind}PRIVATE KEY-----\nAAAA\n-----END {kind}PRIVATE KEY-----\n"


SECRETS = {
    **dict.fromkeys([".env", ".env.local", "deploy/prod.env", "keys/id_ed25519", "tls.KEY", ".netrc"], "x"),
    **dict.fromkeys([".ssh/config", ".ssh/deploy", ".aws/credentials", ".aws/sso/cache.json"], "x"),
    **dict.fromkeys(["secrets.yaml", ".bash_history", "rclone.conf"], "x"),
    "server.pem": private_key("RSA "),
    "notes/deploy": private_key(),
    "project-1234.json": json.dumps({"private_key": private_key("")}),
}
HARMLESS = {
    **dict.fromkeys(["a.py", ".env.example", "keys/id_ed25519.pub", "environment.yml", "tokenizer.json"], "x"),
    "authority.pem": "-----BEGIN CERTIFICATE-----\nAAAA\n",
    "scan.py": 'HEADING = "-----BEGIN PRIVATE KEY-----"\n',
}


@pytest.mark.parametrize(
    "ignore_files",
    [{}, {".gitignore": ".env\n.aws/"}, {".gitignore": "!.env\n!.ssh/"}, {".whaleignore": "!*\n!deploy/\n!keys"}],
    ids=["plain", "ignored by Git", "kept by Git", "a wide .whaleignore"],
)
def test_secrets_stay_behind_and_are_named(tmp_path, ignore_files):
    folder = make(tmp_path, SECRETS | HARMLESS | ignore_files)
    (folder / "settings").symlink_to(".env")
    (folder / "cache.json").symlink_to(".aws/sso/cache.json")
    with tarfile.open(fileobj=io.BytesIO(packed(folder))) as archive:
        assert {entry.name for entry in archive if entry.isfile()} == {*HARMLESS, *ignore_files}
    (note,) = packing.survey(folder).notes
    named = note.partition("stay behind: ")[2].partition(". To send")[0].split(", ")
    files = {name for name in SECRETS if not name.startswith((".ssh/", ".aws/"))}
    assert set(named) == {*files, ".ssh", ".aws", "settings", "cache.json"}


@pytest.mark.parametrize(
    ("lines", "sent"),
    [
        ("!.env", [".env"]),
        ("!*.pem\n!notes/deploy", ["notes/deploy", "server.pem"]),
        ("!.aws/", [".aws/credentials", ".aws/sso/cache.json"]),
        ("!.aws/**", [".aws/credentials", ".aws/sso/cache.json"]),
        ("!.aws\n.aws/sso", [".aws/credentials"]),
        ("!.ssh/deploy", [".ssh/deploy"]),
        ("!.aws/sso/cache.json", [".aws/sso/cache.json"]),
    ],
)
def test_whaleignore_lets_in_only_the_secrets_that_it_names(tmp_path, lines, sent):
    assert uploaded(make(tmp_path, SECRETS | {".whaleignore": lines})) == sent


def test_a_folder_arrives_as_it_was(tmp_path):
    files = {"run.sh": b"#!/bin/sh\n", "données/" + "x" * 200: os.urandom(3 * 2**20)}
    folder = make(tmp_path / "from", files)
    (folder / "run.sh").chmod(0o700)
    (folder / "empty").mkdir()
    unpack(io.BytesIO(packed(folder)), tmp_path / "to")
    assert {name: (tmp_path / "to" / name).read_bytes() for name in files} == files
    assert os.access(tmp_path / "to" / "run.sh", os.X_OK) and (tmp_path / "to" / "empty").is_dir()


@pytest.mark.parametrize("limit", ["UNPACKED_BYTES", "ARCHIVE_BYTES", "ARCHIVE_ENTRIES"])
def test_a_folder_over_a_limit_names_its_largest_part(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(InputError, match="largest parts are data"):
        packed(make(tmp_path, {"a.py": "x", "data/x": os.urandom(2**20)}))
