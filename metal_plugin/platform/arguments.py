"""vLLM's arguments, before it fills in its defaults and so hides which ones the user gave."""

import inspect

from vllm.engine.arg_utils import EngineArgs

from metal_plugin.options import GIVEN
from metal_plugin.platform.gguf import refuse_gguf
from metal_plugin.platform.ignored_flags import warn_of_ignored_flags
from metal_plugin.platform.parallel import read_parallel_arguments


def read_arguments() -> None:
    """For `pre_register_and_update`: the one hook that is early enough is not told them."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not EngineArgs.create_engine_config.__code__:
        frame = frame.f_back
    if frame is None:
        return
    arguments = frame.f_locals["self"]
    refuse_gguf(str(arguments.model))
    read_parallel_arguments(arguments)
    warn_of_ignored_flags(arguments)
    names = ("max_num_seqs", "max_num_batched_tokens", "max_num_scheduled_tokens")
    given = [name for name in names if getattr(arguments, name) is not None]
    arguments.additional_config = {GIVEN: given} | arguments.additional_config
