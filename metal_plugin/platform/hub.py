"""Asks the Hub once whether it has a model, and turns to the cache if it does not answer.

Left to themselves, vLLM and transformers retry each file for minutes, and then fail.
"""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from difflib import get_close_matches
from functools import partial
from io import BufferedReader
from pathlib import Path
from threading import Thread
from typing import BinaryIO, TypeVar

from huggingface_hub import (
    HfFileSystem,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_url,
    model_info,
    snapshot_download,
)
from huggingface_hub.utils import validate_repo_id

from metal_plugin.log import logger
from metal_plugin.models.stores import cached_repo_id
from metal_plugin.models.weight_files import check_complete

_SECONDS_IF_CACHED = 4  # A model that needs no download waits this long for the Hub.
_T = TypeVar("_T")


class _Unavailable(ValueError):
    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem}. {fix}")
        self.problem = problem


def is_repo_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True


class Hub:
    """Looks up the ids of one start-up. A Hub that has failed to answer is not asked again."""

    def __init__(self, token: str | bool | None, download_dir: str | None) -> None:
        self._token, self.download_dir = token, download_dir
        self._outage = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else None

    def locate(self, repo_id: str, revision: str | None, is_model: bool = True) -> str:
        """Return the id if the Hub serves it, and otherwise its folder in the cache."""
        snapshots = self._snapshots(repo_id, revision)
        if is_model and not any((folder / "config.json").exists() for folder in snapshots):
            snapshots = []  # A download that the Hub denied still leaves the model's public README.
        is_cached = any(map(_has_weights, snapshots)) if is_model else bool(snapshots)
        seconds = _SECONDS_IF_CACHED if is_cached else constants.HF_HUB_ETAG_TIMEOUT
        url = hf_hub_url(repo_id, "config.json", revision=revision)

        def find_config() -> None:
            if not get_hf_file_metadata(url, self._token, seconds).commit_hash:
                raise ConnectionError("something else answered, such as a Wi-Fi login page")

        try:
            self._ask(repo_id, revision, seconds, find_config)
        except _Unavailable as refusal:
            if not is_model and isinstance(refusal.__cause__, errors.EntryNotFoundError):
                return repo_id
            if not snapshots:
                raise
            logger.info("%s, so %s comes from the cache.", refusal.problem, repo_id)
            return str(snapshots[0])
        return repo_id

    def list_files(self, repo_id: str, revision: str | None) -> tuple[str, list[str]]:
        """Return the commit of a revision, and the names of its files."""
        seconds = constants.HF_HUB_ETAG_TIMEOUT
        question = partial(model_info, repo_id, revision=revision, token=self._token)
        info = self._ask(repo_id, revision, seconds, question)
        return str(info.sha), [file.rfilename for file in info.siblings or ()]

    def open_file(self, repo_id: str, commit: str, name: str) -> BinaryIO:
        """Return a stream that downloads only the parts of a file that are read."""
        files = HfFileSystem(endpoint=constants.ENDPOINT, token=self._token)

        def open_and_try() -> BinaryIO:
            stream = BufferedReader(files.open(f"{repo_id}@{commit}/{name}"))
            stream.peek()  # Only a download shows that a model is gated.
            return stream

        return self._ask(repo_id, commit, None, open_and_try)

    def _ask(
        self, repo_id: str, revision: str | None, seconds: float | None, question: Callable[[], _T]
    ) -> _T:
        """Return what `question` gets from the Hub, or raise an error that has the fix."""
        try:
            if self._outage is None:
                return _within(seconds, question)
        except errors.GatedRepoError as error:
            fix = "Accept its terms on its page there, and run `hf auth login`."
            raise _Unavailable(f"{repo_id} is gated on Hugging Face", fix) from error
        except errors.RepositoryNotFoundError as error:
            problem = f"{repo_id} is neither a folder nor a model that Hugging Face shows you"
            fix = f"{self._hint(repo_id)} For a private model, run `hf auth login`."
            raise _Unavailable(problem, fix) from error
        except errors.RevisionNotFoundError as error:
            problem = f"{repo_id} has no revision {revision}"
            raise _Unavailable(problem, "Correct --revision.") from error
        except errors.EntryNotFoundError as error:
            fix = f"Serve the model's safetensors or MLX release, or for GGUF, {repo_id}:Q4_K_M"
            raise _Unavailable(f"{repo_id} has no config.json on Hugging Face", fix) from error
        except Exception as error:  # The network, a proxy and the Hub each fail in their own ways.
            cause = " ".join(str(error).split()) or f"no answer in {seconds} s"
            self._outage = f"{constants.ENDPOINT} cannot be reached ({cause})"
        fix = f"{repo_id} is neither a folder nor in the cache. {self._hint(repo_id)} "
        raise _Unavailable(self._outage, f"{fix}A model's first start needs the network.")

    def _snapshots(self, repo_id: str, revision: str | None) -> list[Path]:
        """Return the id's folders in the default cache, and under --download-dir."""
        found: list[Path] = []
        for cache_dir in dict.fromkeys((None, self.download_dir)):
            with suppress(errors.LocalEntryNotFoundError):
                folder = snapshot_download(
                    repo_id,
                    # vLLM fetches weights by commit, which leaves --download-dir with no branches.
                    revision=found[0].name if found else revision,
                    cache_dir=cache_dir,
                    local_files_only=True,
                    ignore_patterns="*",
                )
                found.append(Path(folder))
        return found

    def _hint(self, repo_id: str) -> str:
        cached = Path(constants.HF_HUB_CACHE).glob("models--*")
        known = [cached_repo_id(path.name) for path in cached]
        if "/" not in repo_id:
            known += [path.name for path in Path().iterdir() if path.is_dir()]
        close = get_close_matches(repo_id, set(known) - {repo_id}, n=1, cutoff=0.75)
        return f"Did you mean {close[0]}?" if close else "Check the spelling: an id is OWNER/NAME."


def _within(seconds: float | None, question: Callable[[], _T]) -> _T:
    """Raise unless there is an answer in time. A socket's timeout would not cover a DNS query."""
    answer = Future[_T]()

    def ask() -> None:
        try:
            answer.set_result(question())
        except Exception as error:
            answer.set_exception(error)

    Thread(target=ask, name="hub look-up", daemon=True).start()
    return answer.result(seconds)


def _has_weights(folder: Path) -> bool:
    try:
        return bool(check_complete(folder))
    except ValueError:
        return False
