"""What every model must get right, through the real engine, whatever it caches."""

from tests.support.architectures import WINDOW
from tests.support.engine import prompt

OPTIONS = {"block_size": 16, "max_num_batched_tokens": 64, "max_model_len": 512}


def block_size(running):
    return running.core.scheduler.block_size


def alone_and_ragged(running):
    running.check([prompt(0, 3 * WINDOW + 5)])
    running.check([prompt(length, length) for length in (1, 2, 9, WINDOW - 1, WINDOW + 1, 70)])


def prefix_hit(running, shared):
    """Returns the cached tokens of a prompt that continues an earlier one, and of a sibling."""
    first = prompt(1000 + shared, shared + 1)
    running.check([first], max_tokens=2)
    outputs = running.check([first + prompt(1, 5), first[:shared] + prompt(2, 9)], max_tokens=2)
    return [output.num_cached_tokens for output in outputs]


def preemption(running):
    """Takes most of the pool away while three requests decode."""
    pool = running.core.scheduler.kv_cache_manager.block_pool
    runner, held = running.runner, []
    execute = runner.execute_model

    def squeezing(step):
        drafts = sum(map(len, step.scheduled_spec_decode_tokens.values()))
        decoding = len(step.num_scheduled_tokens) == step.total_num_scheduled_tokens - drafts == 3
        if step.preempted_req_ids and held:
            pool.free_blocks(held)
            held.clear()
            runner.execute_model = execute
        elif decoding:
            held.extend(pool.get_new_blocks(pool.get_num_free_blocks()))
        return execute(step)

    before, size = running.num_preemptions, block_size(running)
    runner.execute_model = squeezing
    length = size * -(-2 * WINDOW // size)
    running.check([prompt(2000 + seed, length - 12 - seed) for seed in range(3)], max_tokens=18)
    assert running.num_preemptions > before
