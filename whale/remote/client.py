"""Talk to a Whale service. Its errors become the ones that the same work would raise locally."""

from __future__ import annotations

import json
import os
import shutil
import socket
import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple
from urllib.parse import quote

import httpx2

from whale.errors import InputError, NoFitError, WhaleError
from whale.remote.tokens import find_token, token_path
from whale.service.progress import report

DEFAULT_SERVER = "http://127.0.0.1:8000"
_POLL_S = 0.3
_OUTAGE_S = 120  # for which a service that has answered before may be away, as during a restart
_BUSY_S = 600  # for which a full queue is tried again

Document = dict[str, Any]
Kind = Literal["job", "plan", "profile"]


class LogPart(NamedTuple):
    text: str
    open_line: str  # which follows the text, and which the next part replaces


class Client:
    """The service is the one in WHALE_SERVER, or else the one that `whale serve` starts by default."""

    def __init__(self) -> None:
        given = os.environ.get("WHALE_SERVER", "").strip() or DEFAULT_SERVER
        # People paste the dashboard's address, which has a fragment.
        self.url = (given if "://" in given else f"http://{given}").partition("#")[0].rstrip("/")
        try:
            address = httpx2.URL(self.url)
        except httpx2.InvalidURL:
            address = httpx2.URL()
        if address.scheme not in ("http", "https") or not address.host:
            raise InputError(f"WHALE_SERVER is {given!r}. Set it to an address such as {DEFAULT_SERVER}.")
        is_here = address.host in ("127.0.0.1", "localhost", "::1", "0.0.0.0", socket.gethostname().lower())
        # The token in WHALE_HOME runs code on this machine, so it is never sent to another.
        if not is_here and not os.environ.get("WHALE_TOKEN", "").strip():
            raise InputError(f"{self.url} needs its token. Set WHALE_TOKEN to the one in its WHALE_HOME/token.")
        token = find_token()
        if token is None:
            raise InputError(f"There is no token in {token_path()}. Start `whale serve`, or set WHALE_TOKEN.")
        self._http = httpx2.Client(
            base_url=address,
            headers={"Authorization": f"Bearer {token}"},
            timeout=httpx2.Timeout(300, connect=10),
            trust_env=not is_here,  # a proxy cannot reach our loopback
        )
        self._has_answered = False

    def get(self, path: str, **params: Any) -> Document:
        return self._document(self._send("GET", path, params={k: v for k, v in params.items() if v is not None}))

    def compute(self, path: str, body: Document) -> Document:
        """Ask for a plan or an estimate, and poll until it is there."""
        response = self._send("POST", path, json=body, params={"wait": 2})
        while response.status_code == 202:
            pending = self._document(response)
            report(pending["progress"])
            time.sleep(_POLL_S)
            response = self._send("GET", pending["location"])
        return self._document(response)

    def submit(self, request: Document, archive: IO[bytes], key: str) -> Document:
        self.get("/v1/jobs", limit=1)  # a wrong address or token shows before the upload
        form, files = {"request": json.dumps(request)}, {"archive": ("work.tar.gz", archive)}
        return self._document(self._send("POST", "/v1/jobs", headers={"Idempotency-Key": key}, data=form, files=files))

    def job(self, job_id: str) -> Document:
        return self.get(_job_path(job_id))

    def cancel(self, job_id: str) -> Document:
        """Return the job once it has stopped, or as it is after half a minute."""
        job = self._document(self._send("POST", f"{_job_path(job_id)}/cancel"))
        deadline = time.monotonic() + 30
        while not job["finished_at"] and time.monotonic() < deadline:
            time.sleep(_POLL_S)
            job = self.job(job_id)
        return job

    def retry(self, job_id: str) -> Document:
        """Queue a failed or cancelled job again, and return it."""
        return self._document(self._send("POST", f"{_job_path(job_id)}/retry"))

    def delete(self, kind: Kind, identity: str) -> None:
        self._send("DELETE", _path(kind, identity))

    def logs(self, job_id: str, follow: bool) -> Iterator[LogPart]:
        after = 0
        while True:
            part = self.get(f"{_job_path(job_id)}/logs", after=after)
            yield LogPart(part["text"], part.get("open_line", ""))
            if part["done"] or not (follow or part["text"]):
                return
            after = part["next"]
            time.sleep(0 if part["text"] else _POLL_S)

    def download(self, job_id: str, path: Path) -> None:
        """Write the trained model whole or not at all."""
        with self._fetched(f"{_job_path(job_id)}/model", path) as fetched:
            fetched.replace(path)

    def download_checkpoint(self, job_id: str, folder: Path) -> Path:
        """Add the job's last checkpoint to a folder, whole or not at all, and return its path there."""
        with self._fetched(f"{_job_path(job_id)}/checkpoint", folder) as fetched:
            checkpoint = next(self._unpacked(fetched).iterdir())
            if (folder / checkpoint.name).exists():
                raise InputError(f"{folder / checkpoint.name} already exists. Choose another folder.")
            folder.mkdir(exist_ok=True)
            return Path(shutil.move(checkpoint, folder))

    def download_log_dir(self, job_id: str, folder: Path) -> Path:
        """Write the job's logs as a new folder, or into an empty one."""
        check_unused(folder)
        with self._fetched(f"{_job_path(job_id)}/log-dir", folder) as fetched:
            unpacked = self._unpacked(fetched)
            folder.mkdir(exist_ok=True)
            for path in unpacked.glob("logs/*"):
                shutil.move(path, folder)
        return folder

    def _unpacked(self, fetched: Path) -> Path:
        try:
            with tarfile.open(fetched) as archive:
                archive.extractall(unpacked := fetched.with_name("unpacked"), filter="data")
        except tarfile.TarError as error:
            raise WhaleError(f"{self.url} sent no archive ({error}). Check WHALE_SERVER.") from None
        return unpacked

    @contextmanager
    def _fetched(self, route: str, destination: Path) -> Iterator[Path]:
        """Download into a temporary folder on the destination's disk."""
        place = destination if destination.is_dir() else destination.parent
        try:
            with (
                closing(self._send("GET", route, stream=True)) as response,
                tempfile.TemporaryDirectory(dir=place, prefix=".whale-") as scratch,
            ):
                path = Path(scratch, "download")
                with path.open("wb") as file:
                    file.writelines(response.iter_bytes())
                yield path
        except httpx2.HTTPError as error:
            raise WhaleError(f"The download broke off ({error}). Run `whale jobs download` again.") from None
        except OSError as error:
            raise InputError(f"Cannot write {destination}: {error.strerror}. Choose another place.") from None

    def _send(self, method: str, path: str, stream: bool = False, **options: Any) -> httpx2.Response:
        """No request of ours does harm when it is repeated, so a full queue or a restart is waited out."""
        started = time.monotonic()
        while True:
            try:
                response = self._http.send(self._http.build_request(method, path, **options), stream=stream)
            except httpx2.TransportError as error:
                if not self._has_answered or time.monotonic() - started > _OUTAGE_S:
                    raise WhaleError(
                        f"Cannot reach the service at {self.url} ({error}). Start `whale serve`, or set WHALE_SERVER."
                    ) from None
                report(f"Waiting for {self.url} to come back")
                time.sleep(1)
                continue
            if response.is_success:
                self._has_answered = True
                return response
            response.read()
            pause = response.headers.get("Retry-After", "")
            patience_s = _OUTAGE_S if self._has_answered else 0
            if response.status_code == 429:
                patience_s = _BUSY_S
            if not pause.isdecimal() or time.monotonic() - started > patience_s:
                raise self._error(response)
            report("The service is busy, so the request is waiting")
            time.sleep(min(int(pause), 60))

    def _document(self, response: httpx2.Response) -> Document:
        try:
            return dict(response.json())
        except (ValueError, TypeError):
            raise self._error(response) from None

    def _error(self, response: httpx2.Response) -> WhaleError:
        try:
            problem = response.json()["error"]
            code, message = problem["code"], problem["message"]
        except (ValueError, KeyError, TypeError):
            status = f"{response.status_code} {response.reason_phrase}"
            return WhaleError(f"{self.url} answered {status}, and not as a Whale service would. Check WHALE_SERVER.")
        if response.status_code == 401:
            return InputError(f"{self.url} refused the token. Set WHALE_TOKEN to the one in its WHALE_HOME/token.")
        if code == "no_fit":
            return NoFitError(message, problem["shortfall_bytes"])
        return (InputError if response.is_client_error and code != "busy" else WhaleError)(message)


def check_unused(folder: Path) -> None:
    """A job's logs overwrite nothing."""
    if not folder.parent.is_dir():
        raise InputError(f"Cannot write the logs in {folder}, since there is no folder {folder.parent}.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is in use. Name a new or empty folder for the job's logs.")


def _job_path(job_id: str) -> str:
    return _path("job", job_id)


def _path(kind: Kind, identity: str) -> str:
    # The service decodes a slash before it routes, so an id with one would reach another route.
    if not identity.strip(". ") or "/" in identity:
        raise InputError(f"{identity!r} is not a {kind}'s id, which is 16 letters and digits.")
    return f"/v1/{kind}s/{quote(identity.strip(), safe='')}"
