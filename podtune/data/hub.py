"""Download one split of a data set on the Hub, or find it in the cache if the Hub fails."""

import json
from collections import Counter
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple

from podtune.atomic import digest
from podtune.data.splits import split_named, split_of
from podtune.errors import InputError, RunError
from podtune.sources import HUB_SPLIT

_TIMEOUT_SECONDS = 10
_CARD = "README.md"
_PREFERRED = (".parquet", ".arrow", ".jsonl", ".json", ".csv")
_Splits = Dict[str, List[str]]  # The files of each.


class Download(NamedTuple):
    commit: str
    files: List[Tuple[str, str]]  # Each one's name for messages, and its path in the cache.
    failure: Optional[str] = None  # Why the Hub's word could not be had, if it could not.


class HubSplit(NamedTuple):
    """`OWNER/NAME[/SUBSET][@REVISION]:SPLIT`."""

    repository: str
    subset: Optional[str]
    revision: Optional[str]
    split: str

    @classmethod
    def parse(cls, text: str) -> Optional["HubSplit"]:
        match = HUB_SPLIT.fullmatch(text)
        if match and match["slice"]:
            raise InputError(f"{text} is a slice. Give the whole split, and --max_examples.")
        return cls(*match.groups()[:-1]) if match else None

    def __str__(self) -> str:
        subset = f"/{self.subset}" if self.subset else ""
        revision = f"@{self.revision}" if self.revision else ""
        return f"{self.repository}{subset}{revision}:{self.split}"

    def download(self, format_of: Callable[[str], Optional[str]]) -> Download:
        """`format_of` gives a data file's suffix, and None for any other file."""
        from huggingface_hub import dataset_info

        try:
            info = dataset_info(self.repository, revision=self.revision, timeout=_TIMEOUT_SECONDS)
        except Exception as error:  # Connection errors share no base class across client versions.
            return self._from_cache(error)
        commit, names = str(info.sha), sorted(each.rfilename for each in info.siblings or ())
        formats = {name: suffix for name in names if (suffix := format_of(name))}
        data = list(formats)
        listed = self._listed_in(self._fetch(_CARD, commit), data) if _CARD in names else None
        if listed is None:
            wanted = _in_one_format(self._choose(self._by_name(data)), formats)
        else:
            wanted = self._choose(listed)
        files = [(f"{self.repository}/{name}", self._fetch(name, commit)) for name in wanted]
        # The cache alone could not tell a whole split from one whose download was cut short.
        for name in (self, self._replace(revision=commit)):
            with suppress(OSError):
                name._receipt().parent.mkdir(parents=True, exist_ok=True)
                name._receipt().write_text(json.dumps([commit, files]))
        return Download(commit, files)

    def pinned(self) -> "HubSplit":
        """Return this split at the commit that was last downloaded."""
        found = self._downloaded()
        return self._replace(revision=found.commit) if found else self

    def _receipt(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_ASSETS_CACHE, "podtune", f"{digest(self)[:32]}.json")

    def _downloaded(self) -> Optional[Download]:
        with suppress(OSError, ValueError):
            found = Download(*json.loads(self._receipt().read_text()))
            if all(Path(path).is_file() for _, path in found.files):
                return found
        return None

    def _from_cache(self, error: Exception) -> Download:
        failure, advice = _explain(error)
        if found := self._downloaded():
            return found._replace(failure=failure)
        raise InputError(f"{self} is no file or folder, and {failure}. {advice}.") from error

    def _fetch(self, name: str, commit: str) -> str:
        from huggingface_hub import errors, hf_hub_download

        try:
            return str(hf_hub_download(self.repository, name, repo_type="dataset", revision=commit))
        except errors.GatedRepoError as error:
            raise InputError(
                f"{self.repository} is gated. Ask for access on its Hub page, then set HF_TOKEN."
            ) from error
        except Exception as error:
            raise RunError(f"Downloading {name} of {self.repository} failed: {error}") from error

    def _listed_in(self, card: str, names: Sequence[str]) -> Optional[_Splits]:
        """Return the splits that the card's `configs` give, if it names their files."""
        from huggingface_hub import metadata_load
        from yaml import YAMLError

        try:
            configs = (metadata_load(card) or {}).get("configs")
            config = self._config(configs) if configs else {}
            entries = _as_list(config.get("data_files") or [])
            if not entries:
                folder = config.get("data_dir")
                return self._by_name(names, folder) if folder else None
            splits: _Splits = {}
            for entry in entries:
                entry = {"split": "train", "path": entry} if isinstance(entry, str) else entry
                for path in _as_list(entry["path"]):
                    pattern = Path(config.get("data_dir") or "", path).parts
                    found = (name for name in names if _matches(name.split("/"), pattern))
                    splits.setdefault(str(entry["split"]), []).extend(found)
            return splits
        except InputError:
            raise
        except (YAMLError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"The {_CARD} of {self.repository} does not list its files in the usual way. "
                "Download those that you want, and give their paths."
            ) from error

    def _config(self, configs: Sequence[Dict[str, Any]]) -> Dict[str, Any]:
        for config in configs:
            name = str(config["config_name"])
            is_default = len(configs) == 1 or name == "default" or config.get("default")
            if name == self.subset or (is_default and not self.subset):
                return config
        names = [str(config["config_name"]) for config in configs]
        raise InputError(
            f"{self.repository} has the subsets {', '.join(names)}. "
            f"Name one, as in {self._replace(subset=names[0])}."
        )

    def _by_name(self, names: Sequence[str], folder: Optional[str] = None) -> _Splits:
        """With no list of files, a subset is a folder, and the files' names tell the splits."""
        top = Path(folder or self.subset or "")
        splits: _Splits = {}
        for name in names:
            if top in Path(name).parents:
                splits.setdefault(split_of(Path(name).relative_to(top)), []).append(name)
        unnamed = splits.pop("", [])
        return splits or {"train": unnamed}

    def _choose(self, splits: _Splits) -> List[str]:
        splits = {split: files for split, files in splits.items() if files}
        if not splits:
            raise InputError(
                f"{self} has no data file that podtune reads, and podtune runs no loading script. "
                "Load it with `datasets`, and give that in Python."
            )
        if self.split not in splits:
            meant = split_named(self.split)
            raise InputError(
                f"{self} does not exist: the splits are {', '.join(splits)}. Name one, as in "
                f"{self._replace(split=meant if meant in splits else next(iter(splits)))}."
            )
        return splits[self.split]


def _in_one_format(names: Sequence[str], formats: Dict[str, str]) -> List[str]:
    """Keep the commonest, as `datasets` does. Other files are notes, or the same data again."""
    counts = Counter(formats[name] for name in names)
    best = max(counts, key=lambda each: (counts[each], *map(each.__eq__, _PREFERRED), each))
    return [name for name in names if formats[name] == best]


def _as_list(value: Any) -> List[Any]:
    return value if isinstance(value, list) else [value]


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Match as a glob does: only `**` goes into folders."""
    if not (parts and pattern):
        return not (parts or pattern)
    if pattern[0] == "**":
        rests = ((parts, pattern[1:]), (parts[1:], pattern), (parts[1:], pattern[1:]))
        return any(_matches(*rest) for rest in rests)
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _explain(error: Exception) -> Tuple[str, str]:
    """Return what went wrong in asking the Hub about a data set, and what to do."""
    from huggingface_hub import errors

    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.RevisionNotFoundError):
        return "the Hub has no such revision", "After the @, give a branch, a tag or a commit"
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return "the Hub serves no such data set", "Check it, or set HF_TOKEN if it is private"
    if status:
        return f"the Hub has failed (HTTP {status})", "Try again later"
    return "the Hub cannot be reached", "Connect to the network, or give a path"
