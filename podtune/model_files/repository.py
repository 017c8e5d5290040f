"""Fetch a model's files from a folder, from the Hub, or from its cache if the Hub fails."""

import json
import os
from abc import ABC, abstractmethod
from contextlib import suppress
from errno import EDQUOT, ENOSPC
from pathlib import Path
from typing import Any, Dict, Optional, Tuple

from podtune.console import warn
from podtune.errors import InputError, RunError

_HUB_TIMEOUT_SECONDS = 10
_REFUSALS = (401, 403, 404)
#: A cached model, adapter or tokenizer has at least one of these.
_FIRST_FILES = (
    "config.json",
    "adapter_config.json",
    "tokenizer.json",
    "vocab.json",
    "spiece.model",
)


class Repository(ABC):
    is_folder = False

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def find(self, file: str) -> Optional[Path]:
        """Return the file's local path, downloading it if need be, or None if it does not exist."""

    @abstractmethod
    def reference(self) -> Tuple[str, Optional[str]]:
        """Return a name and a revision that will find these same files, from any directory."""

    def has(self, file: str) -> bool:
        """Return whether the file exists, without downloading it."""
        return self.find(file) is not None

    def lacks(self, what: str, advice: str) -> InputError:
        """Return the error for something that is needed but missing."""
        return InputError(f"{self.name} has no {what}. {advice}")

    def read_json(self, file: str) -> Optional[Dict[str, Any]]:
        path = self.find(file)
        if path is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from error
        except ValueError as error:
            raise InputError(f"{path} is not valid JSON: {error}.") from error
        if not isinstance(content, dict):
            raise InputError(f"{path} must hold a JSON object.")
        return {k: _as_id(v) if k.endswith("_token_id") else v for k, v in content.items()}


def _as_id(value: Any) -> Any:
    """Read an id that was typed in quotes, which would otherwise match no token."""
    if isinstance(value, list):
        return [_as_id(each) for each in value]
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def open_repository(flag: str, name: str, revision: Optional[str] = None) -> Repository:
    """Open the folder called `name` if there is one, or else the Hub repository."""
    path = Path(os.path.expanduser(name))
    if name and path.is_dir():
        if revision is not None:
            raise InputError(f"--revision is for models on the Hub, but {name} is a folder.")
        return _Folder(str(path))
    if path.is_file():
        raise InputError(f"{flag} {name} is a file. Pass the folder that holds it.")
    return _open_hub(flag, name, revision)


def _open_hub(flag: str, name: str, revision: Optional[str]) -> Repository:
    from huggingface_hub import errors, model_info

    try:
        info = model_info(name, revision=revision, timeout=_HUB_TIMEOUT_SECONDS)
    except errors.HFValidationError as error:
        raise InputError(
            f"{flag} {name} is neither a folder nor a Hub name such as EleutherAI/gpt-neo-125m."
        ) from error
    except Exception as error:  # Connection errors share no base class across Hub client versions.
        cached, status = _HubCache(name, revision, error), _status(error)
        if status and any(map(cached.has, _FIRST_FILES)):
            warn(f"The Hub answers {status} for {name}, so the copy in its cache is used.")
        elif isinstance(error, errors.RevisionNotFoundError):
            raise InputError(
                f"{name} has no revision {revision}. --revision takes a branch, a tag or a commit."
            ) from error
        elif status in _REFUSALS:
            at = "" if revision is None else f" at --revision {revision}"
            raise InputError(
                f"{flag} {name} is neither a folder nor a model that the Hub serves{at}. "
                "Check the spelling, or set HF_TOKEN if it is private."
            ) from error
        return cached
    return _Hub(name, revision, info)


def _status(error: Optional[BaseException]) -> Optional[int]:
    """Return the HTTP status behind an error, if the Hub answered at all."""
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _status(
        error.__cause__
    )


def _explain(error: Exception) -> Optional[Tuple[str, str]]:
    """Return what went wrong in asking the Hub and what to do, unless the network failed."""
    from huggingface_hub import constants

    status = _status(error)
    if status in _REFUSALS:
        return f"the Hub refuses access (HTTP {status})", "Check HF_TOKEN"
    if status:
        fault = "has had too many requests" if status == 429 else "has failed"
        return f"the Hub {fault} (HTTP {status})", "Try again later"
    is_local = isinstance(error, OSError) and (error.filename or error.errno in (ENOSPC, EDQUOT))
    if is_local or str(constants.HF_HUB_CACHE).startswith("~"):  # as for a user with no home
        return (
            f"the Hub's cache cannot be used ({error})",
            "Set HF_HOME to a writable folder that has room",
        )
    return None


class _Folder(Repository):
    is_folder = True

    def reference(self) -> Tuple[str, Optional[str]]:
        return os.path.abspath(self.name), None

    def find(self, file: str) -> Optional[Path]:
        path = Path(self.name, file)
        return path if os.path.isfile(path) else None  # Path.is_file raises on impossible names.


class _Hub(Repository):
    def __init__(self, name: str, revision: Optional[str], info: Any) -> None:
        super().__init__(name)
        self._revision, self._commit = revision, info.sha
        self._files = {sibling.rfilename for sibling in info.siblings}

    def reference(self) -> Tuple[str, Optional[str]]:
        return self.name, self._commit or self._revision

    def has(self, file: str) -> bool:
        return file in self._files

    def find(self, file: str) -> Optional[Path]:
        from huggingface_hub import errors, hf_hub_download

        if file not in self._files:
            return None
        try:
            path = Path(hf_hub_download(self.name, file, revision=self._revision))
        except errors.GatedRepoError as error:
            raise InputError(
                f"{self.name} is gated. Ask for access on its Hub page, then set HF_TOKEN."
            ) from error
        except Exception as error:
            known = _explain(error)
            cause = f"{known[0]}. {known[1]}." if known else error
            raise RunError(f"Downloading {file} of {self.name} failed: {cause}") from error
        # Naming the commit from now on keeps the files consistent, and needs no request for those
        # already cached. It is an older one if the Hub refused the file, and the cache had it.
        self._revision = self._commit = _commit_of(path, file)
        return path


class _HubCache(Repository):
    """The files that were downloaded earlier, for when asking the Hub ends in `failure`."""

    def __init__(self, name: str, revision: Optional[str], failure: Exception) -> None:
        super().__init__(name)
        self._revision, self._failure = revision, failure

    def reference(self) -> Tuple[str, Optional[str]]:
        config = self.find("config.json")
        return self.name, _commit_of(config, "config.json") if config else self._revision

    def find(self, file: str) -> Optional[Path]:
        from huggingface_hub import try_to_load_from_cache

        with suppress(OSError):
            path = try_to_load_from_cache(self.name, file, revision=self._revision)
            return Path(path) if isinstance(path, str) else None
        return None

    def lacks(self, what: str, advice: str) -> InputError:
        cause, advice = _explain(self._failure) or (
            "the Hub cannot be reached",
            "Connect to the network",
        )
        return InputError(
            f"{self.name} is not a folder, {cause}, and its cache on this machine has no {what} "
            f"for that name. {advice}, or pass a folder."
        )


def _commit_of(path: Path, file: str) -> str:
    """The cache names its folders after their commits."""
    return path.parents[file.count("/")].name
