"""Decides a model's contests, from stored results where there are any, and otherwise by timing."""

from collections.abc import Sequence

import mlx.core as mx

from metal_plugin.backend import Backend
from metal_plugin.cache.layers import Layer
from metal_plugin.kernels.tuning import UNTUNED, Tuning
from metal_plugin.log import logger
from metal_plugin.models.interface import Model
from metal_plugin.models.seam import DecoderModel
from metal_plugin.tuning import store, timing
from metal_plugin.tuning.attention import attention_contests
from metal_plugin.tuning.contest import Contest
from metal_plugin.tuning.decode import decode_contests
from metal_plugin.tuning.store import Result

MAX_SECONDS = 20
# No contest or round starts in the last seconds, since compiling cannot be cut off.
USABLE_SECONDS = MAX_SECONDS - 4
_NO_TIME = "there was no time left"


def model_contests(
    backend: Backend, model: Model, layers: Sequence[Layer], pages: Sequence[tuple[int, int]]
) -> list[Contest]:
    """Return the contests of a model, the most valuable first.

    `layers` starts with the model's own, and `pages` has each one's block size and page bytes.
    """
    if backend is Backend.PORTABLE or not isinstance(model, DecoderModel):
        return []
    return [*decode_contests(backend, model, pages), *attention_contests(backend, layers, pages)]


def tune(contests: Sequence[Contest], can_time: bool) -> Tuning:
    """Return the tuning of the stored results. With `can_time`, first make those that are missing.

    Every choice but a default has just passed its check, which has also compiled its kernels.
    """
    tuning, deadline = UNTUNED, timing.now() + USABLE_SECONDS
    for index, contest in enumerate(contests, 1):
        default = contest.candidates[0]
        if result := stored_result(contest):
            is_usable = result.choice != default and not _failure(contest, result.choice)
            choice = result.choice if is_usable else default
        elif can_time:
            logger.info(
                "Tuning for this Mac, once (%d of %d): %s", index, len(contests), contest.name
            )
            store.save(result := _decide(contest, tuning, deadline))
            mx.clear_cache()  # MLX's buffer cache has no limit yet.
            choice = result.choice
            if _NO_TIME in result.note:
                logger.info("Out of time, so it keeps its default until `doctor --tuning redo`")
        else:
            continue
        if choice != default:
            logger.info("%s: %s", contest.name, choice)
            tuning = contest.apply(choice, tuning)
    return tuning


def stored_result(contest: Contest) -> Result | None:
    result = store.load(contest.name)
    return result if result and result.choice in contest.candidates else None


def skip(contest: Contest) -> None:
    """Store the default as a contest's result, so that no start times it."""
    store.save(_default(contest, "skipped"))


def _decide(contest: Contest, tuning: Tuning, deadline: float) -> Result:
    """Check a contest's candidates, and time those that pass on top of the choices so far."""
    if timing.now() > deadline:
        return _default(contest, _NO_TIME)
    default, notes = contest.candidates[0], []
    try:
        tunings = {default: tuning}
        for candidate in contest.challengers(tuning):
            if timing.now() > deadline:
                return _default(contest, _NO_TIME)
            if failure := _failure(contest, candidate):
                notes.append(failure)
            else:
                tunings[candidate] = contest.apply(candidate, tuning)
        if len(tunings) == 1:
            return _default(contest, "; ".join(notes) or "no other candidate suits this Mac")
        seconds = timing.race({name: contest.workload(t) for name, t in tunings.items()}, deadline)
    except (RuntimeError, ValueError) as error:
        logger.warning("Keeping the default for %s, whose timing failed: %s", contest.name, error)
        return _default(contest, f"the timing failed: {error}")
    return Result(
        mac=store.this_mac(),
        contest=contest.name,
        choice=timing.winner(seconds, default),
        milliseconds={name: round(1000 * value, 3) for name, value in seconds.items()},
        note="; ".join(notes if seconds else [*notes, _NO_TIME]),
    )


def _failure(contest: Contest, candidate: str) -> str:
    """Check a candidate, and return why it cannot be used, or "" if it can."""
    try:
        contest.check(candidate)
    except (RuntimeError, ValueError) as error:
        logger.warning(
            "Not using %r for %s. Please report this: %s", candidate, contest.name, error
        )
        return f"{candidate} failed its check: {error}"
    return ""


def _default(contest: Contest, note: str) -> Result:
    default = contest.candidates[0]
    return Result(mac=store.this_mac(), contest=contest.name, choice=default, note=note)
