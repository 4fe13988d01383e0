"""Adjusts the environment, logging, signals and exit of vLLM's processes, to serve for days."""

import functools
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time

from vllm import envs

from metal_plugin import upstream
from metal_plugin.log import logger

# These messages of each logger are dropped. They are about devices and compilers that are not in
# use, or about the cache's size, which the plan's own line gives.
_NOISE = {
    "vllm.config.kernel": "Final IR op priority",
    "vllm.config.scheduler": "class <class 'metal_plugin.",  # It is vLLM's own, with a mixin.
    "vllm.config.vllm": "Inductor compilation was disabled",
    "vllm.distributed.kv_transfer.kv_connector.v1.base": "is experimental",
    "vllm.triton_utils.importing": "Triton",
    "vllm.utils.numa_utils": "NUMA binding unavailable",
    "vllm.utils.system_utils": "Found ulimit",  # mlx-lm fixes it at 2,048, which is plenty.
    "vllm.v1.core.kv_cache_planning": "max_model_len: full",
    "vllm.v1.core.kv_cache_utils": "KV cache size",
    "torch.utils.cpp_extension": "No CUDA runtime",
}


@functools.cache
def prepare_process() -> None:
    # macOS unwires buffers after a second or two without GPU work, and each turn of a chat would
    # pay to wire the weights again. MLX reads this when it first uses the GPU.
    os.environ.setdefault("MLX_METAL_RESIDENCY_REFRESH_INTERVAL_MS", "500")
    for name in ("vllm.v1.metrics.loggers", "vllm.v1.core.kv_cache_planning"):
        logging.getLogger(name).addFilter(_without_device)
    for name, text in _NOISE.items():
        logging.getLogger(name).addFilter(functools.partial(_lacks, text))
    if multiprocessing.current_process().name.startswith(("EngineCore", "VllmWorker")):
        threading.Thread(target=_exit_with_parent, name="parent watch", daemon=True).start()
        threading.excepthook = _exit_with_socket_thread
    _explain_imports()


def _is_serve_command() -> bool:
    """Return whether this is the process of `vllm serve` itself. Its children get its arguments."""
    return sys.argv[1:2] == ["serve"] and multiprocessing.current_process().name == "MainProcess"


def _explain_imports() -> None:
    """Say why `vllm serve` is silent at first. vLLM sets up its log only after its imports."""
    is_plain = not any(word.startswith(("-h", "--help", "--log")) for word in sys.argv)
    if _is_serve_command() and is_plain and envs.VLLM_LOGGING_LEVEL == "INFO":
        print("Importing vLLM, torch and transformers, which takes a while.", flush=True)


@functools.cache
def explain_engine_start() -> None:
    """Say why `vllm serve` is silent once it has checked its config."""
    if _is_serve_command():
        logger.info("Starting the engine. Its process first imports the same libraries again.")


def interrupt_start_up() -> None:
    """Let Ctrl-C end the server while the model loads.

    asyncio replaces Python's own handler with one that waits for the event loop, which
    is blocked until the engine is ready. vLLM installs another once it serves. Until then
    there is nothing to finish, and the engine ends with its parent.
    """
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, lambda number, frame: os._exit(128 + number))


def _lacks(text: str, record: logging.LogRecord) -> bool:
    return text not in record.getMessage()


def _without_device(record: logging.LogRecord) -> bool:
    """Take "CPU" out of a message. vLLM names the cache after torch's device, and ours is MLX's."""
    record.msg, record.args = record.getMessage().replace(" CPU", ""), ()
    return True


def _exit_with_socket_thread(failure: threading.ExceptHookArgs) -> None:
    """End an engine that can no longer hear or answer. Its server would go on looking healthy."""
    threading.__excepthook__(failure)
    if failure.thread and upstream.is_engine_socket_thread(failure.thread):
        os._exit(1)


def _exit_with_parent() -> None:
    """End with the parent process. After a kill, the engine would live on with its memory wired."""
    while (parent := multiprocessing.parent_process()) is None:  # The spawn is not complete yet.
        time.sleep(0.1)
    parent.join()
    os._exit(1)
