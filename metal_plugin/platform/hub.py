"""Asks the Hub once whether it has a model, and turns to the cache if it does not answer.

Left to themselves, vLLM and transformers retry each file for minutes, and then fail.
"""

from concurrent.futures import Future
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from threading import Thread

from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url, snapshot_download

from metal_plugin.log import logger
from metal_plugin.models.weight_files import check_complete

_SECONDS_IF_CACHED = 4  # A model that needs no download waits this long for the Hub.


class Hub:
    """Looks up the ids of one start-up. A Hub that has failed to answer is not asked again."""

    def __init__(self, token: str | bool | None, download_dir: str | None) -> None:
        self._token, self._download_dir = token, download_dir
        self._outage = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else None

    def locate(self, repo_id: str, revision: str | None, is_model: bool = True) -> str:
        """Return the id if the Hub serves it, and otherwise its folder in the cache."""
        snapshots = self._snapshots(repo_id, revision)
        if is_model and not any((folder / "config.json").exists() for folder in snapshots):
            snapshots = []  # A download that the Hub denied still leaves the model's public README.
        is_cached = any(map(_has_weights, snapshots)) if is_model else bool(snapshots)
        seconds = _SECONDS_IF_CACHED if is_cached else constants.HF_HUB_ETAG_TIMEOUT
        try:
            if self._outage is None:
                self._ask(repo_id, revision, seconds)
                return repo_id
        except errors.GatedRepoError:
            problem = f"{repo_id} is gated on Hugging Face"
            fix = "Accept its terms on its page there, and run `hf auth login`."
        except errors.RepositoryNotFoundError:
            problem = f"{repo_id} is neither a folder nor a model that Hugging Face shows you"
            fix = f"{self._hint(repo_id)} For a private model, run `hf auth login`."
        except errors.RevisionNotFoundError:
            problem, fix = f"{repo_id} has no revision {revision}", "Correct --revision."
        except errors.EntryNotFoundError:
            if not is_model:
                return repo_id
            problem = f"{repo_id} has no config.json on Hugging Face"
            fix = "Serve the model's safetensors or MLX release."
        except Exception as error:  # The network, a proxy and the Hub each fail in their own ways.
            cause = " ".join(str(error).split()) or f"no answer in {seconds} s"
            self._outage = f"{constants.ENDPOINT} cannot be reached ({cause})"
        if self._outage:
            problem = self._outage
            fix = f"{repo_id} is neither a folder nor in the cache. {self._hint(repo_id)} "
            fix += "A model's first start needs the network."
        if not snapshots:
            raise ValueError(f"{problem}. {fix}")
        logger.info("%s, so %s comes from the cache.", problem, repo_id)
        return str(snapshots[0])

    def _ask(self, repo_id: str, revision: str | None, seconds: float) -> None:
        """Raise unless the Hub answers in time. A socket's timeout would not cover a DNS query."""
        url, answer = hf_hub_url(repo_id, "config.json", revision=revision), Future[str | None]()

        def ask() -> None:
            try:
                answer.set_result(get_hf_file_metadata(url, self._token, seconds).commit_hash)
            except Exception as error:
                answer.set_exception(error)

        Thread(target=ask, name="hub look-up", daemon=True).start()
        if not answer.result(seconds):
            raise ConnectionError("something else answered, such as a Wi-Fi login page")

    def _snapshots(self, repo_id: str, revision: str | None) -> list[Path]:
        """Return the id's folders in the default cache, and under --download-dir."""
        found: list[Path] = []
        for cache_dir in dict.fromkeys((None, self._download_dir)):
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
        known = [path.name.removeprefix("models--").replace("--", "/") for path in cached]
        if "/" not in repo_id:
            known += [path.name for path in Path().iterdir() if path.is_dir()]
        close = get_close_matches(repo_id, set(known) - {repo_id}, n=1, cutoff=0.75)
        return f"Did you mean {close[0]}?" if close else "Check the spelling: an id is OWNER/NAME."


def _has_weights(folder: Path) -> bool:
    try:
        return bool(check_complete(folder))
    except ValueError:
        return False
