"""The doctor's part that shows, forgets or skips the tuner's choices for a model."""

from metal_plugin.backend import Backend, selected_backend
from metal_plugin.cache.specs import page_sizes
from metal_plugin.cli.report import Report, TunedChoice
from metal_plugin.kernels.tuning import UNTUNED, Tuning
from metal_plugin.loader import ModelLoader
from metal_plugin.tuning import steps, store, tuner
from metal_plugin.tuning.float16 import float16_gain


def report_tuning(loader: ModelLoader, action: str | None, report: Report) -> Tuning:
    """Carry out `--tuning`, add the choices to the report, and return those that are stored."""
    backend, model, tuning = selected_backend(), loader.sketched_model, UNTUNED
    pages = page_sizes(model.layers, loader.vllm_config)
    for contest in tuner.model_contests(backend, model, model.layers, pages):
        if action == "redo":
            store.forget(contest.name)
        elif action == "skip":
            tuner.skip(contest)
        default = contest.candidates[0]
        row = TunedChoice(contest=contest.name, choice=default, milliseconds={}, note="")
        if (result := tuner.stored_result(contest)) is None:
            row["note"] = "the next start will time it" if backend is Backend.METAL else "not timed"
        else:
            row["choice"], row["note"] = result.choice, result.note
            row["milliseconds"] = result.milliseconds
            tuning = tuning if result.choice == default else contest.apply(result.choice, tuning)
        report.setdefault("tuning", []).append(row)

    name = steps.result_name(loader.vllm_config)
    if action == "redo":
        store.forget(name)
    elif action == "skip":
        steps.skip(loader.vllm_config)
    if (result := store.load(name)) and result.milliseconds:
        row = TunedChoice(
            contest=name, choice=result.choice, milliseconds=result.milliseconds, note=result.note
        )
        report.setdefault("tuning", []).append(row)

    if gain := float16_gain(report["device"]["name"], loader.config["model_type"], loader.dtype):
        report["notes"].append(
            f"This chip multiplies {gain:.2f} times as fast in float16, so --dtype float16 should "
            "shorten this model's prefill. Leave it out again if requests fail with an overflow."
        )
    return tuning
