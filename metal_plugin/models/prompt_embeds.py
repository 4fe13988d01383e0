"""--enable-prompt-embeds: embeddings from a request take the place of its tokens' embeddings."""

import mlx.core as mx
import numpy as np

from metal_plugin.forward_context import get_forward_context
from metal_plugin.input_batch import InputsEmbeds
from metal_plugin.interception import ModuleCall, Order, intercept, watching
from metal_plugin.models.comparison import DummyRun, dummy_token_ids, logits_error
from metal_plugin.models.seam import DecoderModel

# Both runs have the same shapes, and so the same kernels, which round alike in any type.
_TOLERANCE = 1e-3


def enable_prompt_embeds(model: DecoderModel) -> None:
    """Make the model honour a batch's `inputs_embeds`, or raise if it cannot.

    As in vLLM, the embeddings are the first layer's input, after any scaling. That does not work
    for a model that also reads its token ids elsewhere, or adds positions to its embeddings.
    """
    intercept(model.module.layers[0], _replace_embeddings, Order.SEAM)
    model.findings.once("prompt embeddings", lambda: _check(model))


def _check(model: DecoderModel) -> None:
    first_layer = model.module.layers[0]
    inputs: list[mx.array] = []

    def record(layer: ModuleCall, x: mx.array, *args: object, **kwargs: object) -> object:
        inputs.append(x.reshape(-1, x.shape[-1]))
        return layer(x, *args, **kwargs)

    def logits(token_ids: list[int], inputs_embeds: InputsEmbeds | None = None) -> mx.array:
        run = DummyRun(model)
        return run.logits(run.next_batch(token_ids, all_logits=True, inputs_embeds=inputs_embeds))

    # The first token comes again at the end. Its two embeddings differ if positions are added.
    token_ids = dummy_token_ids(model.module)[:3]
    token_ids.append(token_ids[0])
    with watching([(first_layer, record)]):
        expected = logits(token_ids)
    if inputs and len(inputs[0]) == len(token_ids) and mx.array_equal(inputs[0][0], inputs[0][-1]):
        actual = logits([0] * len(token_ids), InputsEmbeds(np.arange(len(token_ids)), inputs[0]))
        if logits_error(actual, expected) < _TOLERANCE:
            return
    raise ValueError(
        "metal-plugin does not support --enable-prompt-embeds for this model, whose layers "
        "depend on more than its token embeddings. Start without it."
    )


def _replace_embeddings(layer: ModuleCall, x: mx.array, *args: object, **kwargs: object) -> object:
    context = get_forward_context()
    embeds = context.inputs_embeds if context else None
    if context and embeds and context.rows is not None:
        embeds = embeds.within(context.rows)
    if embeds:
        rows = x.reshape(-1, x.shape[-1])
        rows[mx.array(embeds.rows)] = embeds.values.astype(x.dtype)
        x = rows.reshape(x.shape)
    return layer(x, *args, **kwargs)
