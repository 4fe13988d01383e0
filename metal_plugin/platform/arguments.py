"""Reads vLLM's arguments before it fills in defaults, and so hides which ones the user gave."""

from uuid import uuid4

from vllm.engine.arg_utils import EngineArgs

from metal_plugin.options import ACTIVE_SEQS, ENGINE_ID, GIVEN
from metal_plugin.parallel.config import read_parallel_arguments
from metal_plugin.platform.flags import refuse_attention_backend
from metal_plugin.platform.ignored_flags import warn_of_ignored_flags
from metal_plugin.platform.model_argument import locate_models

# The memory plan chooses each of these, unless the user has.
_PLANNED = ("max_num_seqs", "max_num_batched_tokens", "max_num_scheduled_tokens")


def read_arguments(arguments: EngineArgs) -> None:
    locate_models(arguments)
    refuse_attention_backend(arguments)
    read_parallel_arguments(arguments)
    warn_of_ignored_flags(arguments)
    given = [name for name in _PLANNED if getattr(arguments, name) is not None]
    # The default is the integer 4, and the command line gives a float.
    if arguments.mm_processor_cache_gb is not EngineArgs.mm_processor_cache_gb:
        given.append("mm_processor_cache_gb")
    facts = {ENGINE_ID: uuid4().hex, ACTIVE_SEQS: arguments.max_num_active_seqs}
    arguments.additional_config = {GIVEN: given} | arguments.additional_config | facts
