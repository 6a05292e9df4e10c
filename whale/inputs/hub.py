"""`hf://OWNER/NAME`: a model on the Hugging Face hub. huggingface_hub keeps the cache, the token and the endpoint."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from whale.errors import InputError
from whale.inputs.files import parse_json, to_text

_PART = r"\w[\w.-]{0,95}"
_ADDRESS = re.compile(rf"hf://({_PART}/{_PART})(?:@({_PART}))?/?", re.I | re.A)
_PUBLIC_TIMEOUT_S = 10
_PUBLIC_BYTES = 2**20


def is_on_hub(source: object) -> bool:
    return isinstance(source, str) and source.strip().lower().startswith("hf://")


@dataclass(frozen=True)
class HubModel:
    repository: str
    revision: str | None

    @classmethod
    def of(cls, address: str) -> HubModel:
        match = _ADDRESS.fullmatch(address.strip())
        if not match:
            raise InputError(
                f"{address[:200]!r} names no model on the hub. Write hf://OWNER/NAME, with @BRANCH, @TAG or @COMMIT "
                "after it for another revision."
            )
        return cls(match[1], match[2])

    @property
    def name(self) -> str:
        return self.repository.partition("/")[2]

    def __str__(self) -> str:
        return f"hf://{self.repository}{f'@{self.revision}' if self.revision else ''}"

    def config(self) -> Path:
        """The first answer holds for the process, so that a model's config and weights are of one commit."""
        if not _config_of(self).is_file():  # the cache was cleared
            _config_of.cache_clear()
        return _config_of(self)

    def fetch(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        commit = self.config().parent.name
        with _explained(self, file):
            return Path(hf_hub_download(self.repository, file, revision=commit))

    def public_config(self) -> object:
        """The config as anyone can read it: without this machine's token, and past its cache of private models."""
        from huggingface_hub import get_session, hf_hub_url, hf_raise_for_status

        data = b""
        with _explained(self, "config.json", "The service reads only public models, so send the config's content."):
            url = hf_hub_url(self.repository, "config.json", revision=self.revision)
            with get_session().stream("GET", url, timeout=_PUBLIC_TIMEOUT_S, follow_redirects=True) as response:
                hf_raise_for_status(response)
                for chunk in response.iter_bytes():
                    data += chunk
                    if len(data) > _PUBLIC_BYTES:
                        break
        where = f"The config of {self}"
        return parse_json(to_text(data, where, _PUBLIC_BYTES), where)


class MissingFileError(InputError):
    """The hub has no such file, or cannot be reached and the cache has none."""


@cache
def _config_of(model: HubModel) -> Path:
    from huggingface_hub import hf_hub_download

    with _explained(model, "config.json"):
        return Path(hf_hub_download(model.repository, "config.json", revision=model.revision))


@contextmanager
def _explained(model: HubModel, file: str, way_out: str = "") -> Iterator[None]:
    import httpx2
    from huggingface_hub import errors

    log_in = way_out or "For a private or gated model, get access on its page and run `hf auth login`, or set HF_TOKEN."
    try:
        yield
    except errors.GatedRepoError:
        raise InputError(f"{model} is gated. {log_in}") from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{model}: the model has no such revision. Check the part after the @.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(f"The hub has no model {model}. Check the name. {log_in}") from None
    except errors.RemoteEntryNotFoundError:
        raise MissingFileError(f"{model} has no {file}. Name a model in the format of Transformers.") from None
    except (OSError, httpx2.HTTPError) as error:
        cause = " ".join(str(error.__cause__ or error).split())[:200]
        kind = MissingFileError if isinstance(error, errors.EntryNotFoundError) else InputError
        raise kind(f"Cannot get {file} of {model} ({cause}). Check the name and the connection. {log_in}") from None
