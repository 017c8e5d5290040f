"""Fetch a model's files from a folder, from the Hub, or from the Hub's cache when offline."""

import json
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Dict, Optional, Tuple

from podtune.errors import InputError, RunError

_HUB_TIMEOUT_SECONDS = 10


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
        return content


def open_repository(flag: str, name: str, revision: Optional[str] = None) -> Repository:
    """Open the folder called `name` if there is one, or else the Hub repository."""
    path = Path(name).expanduser()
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
    except errors.RevisionNotFoundError as error:
        raise InputError(
            f"{name} has no revision {revision}. --revision takes a branch, a tag or a commit."
        ) from error
    except Exception as error:  # Connection errors share no base class across Hub client versions.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            at = "" if revision is None else f" at --revision {revision}"
            raise InputError(
                f"{flag} {name} is neither a folder nor a model that the Hub serves{at}. "
                "Check the spelling, or set HF_TOKEN if it is private."
            ) from error
        info = None
    return _Hub(name, revision, info)


class _Folder(Repository):
    is_folder = True

    def reference(self) -> Tuple[str, Optional[str]]:
        return os.path.abspath(self.name), None

    def find(self, file: str) -> Optional[Path]:
        path = Path(self.name, file)
        return path if os.path.isfile(path) else None  # Path.is_file raises on impossible names.


class _Hub(Repository):
    """Without `info`, the Hub could not be reached, and only its cache is read."""

    def __init__(self, name: str, revision: Optional[str], info: Any) -> None:
        super().__init__(name)
        self._revision, self._commit = revision, info and info.sha
        self._files = info and {sibling.rfilename for sibling in info.siblings}
        self._is_offline = info is None

    def reference(self) -> Tuple[str, Optional[str]]:
        # The cache names its folders after their commits.
        config = self.find("config.json") if self._is_offline else None
        return self.name, config.parent.name if config else self._commit or self._revision

    def has(self, file: str) -> bool:
        return super().has(file) if self._is_offline else file in self._files

    def find(self, file: str) -> Optional[Path]:
        from huggingface_hub import errors, hf_hub_download

        offline = self._is_offline
        if not offline and file not in self._files:
            return None
        try:
            path = hf_hub_download(
                self.name, file, revision=self._revision, local_files_only=offline
            )
        except errors.GatedRepoError as error:
            raise InputError(
                f"{self.name} is gated. Ask for access on its Hub page, then set HF_TOKEN."
            ) from error
        except Exception as error:
            if offline:
                return None
            raise RunError(f"Downloading {file} of {self.name} failed: {error}") from error
        # The first download told the cache what the revision means. Naming the commit from now on
        # keeps the files consistent, and needs no request for those already cached.
        self._revision = self._commit or self._revision
        return Path(path)

    def lacks(self, what: str, advice: str) -> InputError:
        if not self._is_offline:
            return super().lacks(what, advice)
        return InputError(
            f"{self.name} is not a folder, the Hub cannot be reached, and its cache on this "
            f"machine has no {what} for that name. Connect to the network, or pass a folder."
        )
