"""What a step with drafts asks of a Mac, at the published shapes of the hybrid models."""

from collections import Counter
from unittest import mock

import pytest

from metal_plugin.features.interface import Speculator
from metal_plugin.features.spec_decode.folding import tape_bytes
from metal_plugin.kernels.shaders import Launcher
from metal_plugin.kernels.tuning import ALL_FUSED, UNTUNED
from metal_plugin.worker.async_output import AsyncOutput
from tests.support import drafts
from tests.support.dry import decoding, dry_device, dry_engine, in_export
from tests.support.real_shapes import MODELS


def accepting(count):
    """Nothing is evaluated, so this decides that each stream keeps `count` of its drafts."""

    def new_token_ids(output):
        step = output._step
        return {r: [5] * (1 + count * (r in step.draft_token_ids)) for r in step.first_logits_row}

    return mock.patch.object(AsyncOutput, "_new_token_ids", property(new_token_ids))


@pytest.mark.slow
@pytest.mark.parametrize("tuning", [UNTUNED, ALL_FUSED], ids=["untuned", "fused"])
@pytest.mark.parametrize("name", ["Qwen3.5-27B", "Qwen3.5-35B-A3B"])
def test_seven_drafts_add_few_launches_and_streams_add_none(name, tuning):
    def count():
        with (
            mock.patch("metal_plugin.features.spec_decode.feature.enable_rewinding"),
            dry_device() as device,
            dry_engine(
                MODELS[name][0], tuning, **drafts.options("ngram", num_speculative_tokens=7)
            ) as running,
            accepting(4),
        ):
            with mock.patch.object(running.feature(Speculator), "plan", return_value=({}, {})):
                plain = device.launches(decoding(running, 1, 300, temperature=0))
            drafted = []
            with drafts.eager(running, lambda tokens, count: [5] * count):
                for streams in (1, 4):
                    step = decoding(running, streams, 300, temperature=0)
                    with mock.patch.object(
                        Launcher, "on_slab", autospec=True, side_effect=Launcher.on_slab
                    ) as on_slab:
                        drafted.append(device.launches(step))
                    names = Counter(call.args[2].name for call in on_slab.call_args_list)
                    # One launch of each layer has all the streams, and nothing else uses a state.
                    assert names["delta_layer"] == len(running.model.trace.recurrent)
                    assert not names.keys() & {"delta", "read_state", "write_state"}
                    assert running.runner._unsettled[-1]._step.batch.num_tokens == 8 * streams
            return plain, *drafted, tape_bytes(running.model.layers)

    plain, one, four, row_bytes = in_export(count)
    print(
        f"{plain.total()} launches, {one.total()} with drafts, and {row_bytes} bytes of tape a row"
    )
    assert one == four and one.total() <= 1.15 * plain.total()
