"""A hybrid model's superseded checkpoints leave the prefix cache before anything in use."""

import gc
import weakref
from functools import cache

import numpy as np
import pytest
from vllm.v1.request import RequestStatus

from metal_plugin.cache.conversations import MAX_CHECKPOINTS, Conversations
from tests.support.engine import engine, prompt
from tests.support.scheduling import Server, started_core

KEYS = 3 * 20_000  # The tokens of three conversations.
STEP = 2048


@cache
def core(drafts, name="Qwen3.5-27B"):
    options = {"max_model_len": 65536, "max_num_batched_tokens": STEP, "max_num_seqs": 8}
    return started_core(name, drafts, **options)


@pytest.fixture(params=[False, True], ids=["plain", "dflash"])
def server(request):
    """Makes a server whose pool is `ratio` times the model's keys and values."""

    def make(ratio, **options):
        return Server(core(request.param), ratio * KEYS, **options)

    return make


def filled(running, turns):
    """Fill the pool with conversations that never return, as in a server that has run for days."""
    for _ in range(running.pool.num_gpu_blocks // 24 + 1):
        running.converse([running.text(20_000)], turns, message=70, reply=1)
    return running


@pytest.mark.parametrize(
    ("first", "turns", "message", "reply"),
    [
        (19_500, 3, 200, 30),
        pytest.param(16_000, 4, 100, 900, marks=pytest.mark.slow),
        pytest.param(2000, 18, 1000, 50, marks=pytest.mark.slow),
    ],
    ids=["long", "long replies", "growing"],
)
@pytest.mark.parametrize("at_once", [False, True], ids=["in turn", "at once"])
@pytest.mark.parametrize("keeps_replies", [True, False], ids=["whole replies", "thinking dropped"])
def test_three_conversations_hit_in_a_pool_of_one_and_a_half_times_their_keys(
    server, first, turns, message, reply, at_once, keeps_replies
):
    running = server(1.5, shared=at_once)
    prompts = [running.text(first) for _ in range(3)]
    assert running.converse(prompts, turns, message, reply, at_once, keeps_replies) >= 0.85


def test_in_a_full_pool_they_soon_stop_evicting_each_other(server):
    running = filled(server(1.5), turns=2)
    assert running.converse([running.text(19_500) for _ in range(3)], 10, 50, 30) >= 0.85


def test_in_vllms_own_order_they_hit_nothing(server):
    running = server(1.5, plain=True)
    assert running.converse([running.text(19_500) for _ in range(3)], 3, 200, 30) == 0


@pytest.mark.parametrize("turns", [2, pytest.param(12, marks=pytest.mark.slow)])
def test_a_full_pool_keeps_a_system_prompt_for_the_second_conversation(server, turns):
    running = filled(server(1.5), turns)
    system = running.text(15_000)
    running.converse([system + running.text(300)], 6, message=900, reply=20)
    assert running.ask(system + running.text(300)) >= len(system) - STEP
    running.converse([running.text(19_500), running.text(19_500)], 2, message=200, reply=20)
    assert running.ask(system + running.text(300)) >= len(system) - 832


def test_old_conversations_give_way_to_checkpoints_all_along_a_new_prompt(server):
    running = filled(server(3), turns=12)
    system = running.text(9000)
    running.ask(system + running.text(11_000))
    assert running.ask(system + running.text(11_000)) >= len(system) - 2 * STEP


@pytest.mark.parametrize("keeps_replies", [True, False])
def test_a_full_pool_serves_a_retry_and_an_edited_last_message(server, keeps_replies):
    running = filled(server(1.5), turns=2)
    prompts = [running.text(17_000) for _ in range(3)]
    running.converse(prompts, 3, message=300, reply=100, keeps_replies=keeps_replies)
    history = prompts[-1]
    last = history + running.text(1500)
    running.ask(last, reply=100)
    assert running.ask(last, reply=100) >= len(last) - 64
    assert running.ask(history + running.text(1500)) >= len(history) - 100 - 64


def test_a_long_reply_is_not_computed_again(server):
    running = filled(server(1.5), turns=2)
    prompts = [running.text(17_000) for _ in range(2)]
    running.converse(prompts, 2, message=100, reply=1000)
    assert running.ask(prompts[0] + running.text(100)) >= len(prompts[0]) - 832


@pytest.mark.parametrize("preempted", [False, True], ids=["aborted", "preempted"])
def test_a_prefill_that_was_cut_short_resumes_where_it_stopped(server, preempted):
    running = filled(server(1.5), turns=2)
    scheduler, tokens = running.scheduler, running.text(25_000)
    request = running.add(tokens)
    while request.num_computed_tokens < 15_000:
        running.step()
    running.settle()
    reached = request.num_computed_tokens
    if preempted:
        scheduler.running.remove(request)
        scheduler._preempt_request(request, 0)
        running.step()
        assert request.num_computed_tokens > reached
    else:
        scheduler.finish_requests([request.request_id], RequestStatus.FINISHED_ABORTED)
        running.converse([running.text(19_500), running.text(19_500)], 2, message=200, reply=20)
        assert running.ask(tokens) == reached


def test_states_stay_cached_when_a_drafters_pages_make_the_blocks_of_attention_longer():
    # This drafter's keys are twice the size of the target's.
    running = Server(core(True, "Qwen3.5-35B-A3B"), 10 * KEYS)
    sizes = {group.block_size for group in running.scheduler.kv_cache_config.kv_cache_groups}
    assert sizes == {576, 1152}
    # After a hit inside the first block, steps of two blocks would end at odd multiples of 576.
    running.scheduler.max_num_scheduled_tokens = 1200
    system = running.text(15_000)
    running.ask(system[:300])
    assert running.ask(system + running.text(3000)) == 256
    assert running.ask(system + running.text(3000)) >= len(system) - 1152


def test_three_conversations_hit_when_the_groups_block_sizes_differ():
    running = Server(core(True, "Qwen3.5-35B-A3B"), 2 * KEYS)
    assert running.converse([running.text(19_500) for _ in range(3)], 3, 200, 30) >= 0.85


def branch_at_random(running, seed, num_rounds):
    """Continue, edit, repeat and abort conversations. Return each request's hit."""
    rng, histories, requests = np.random.default_rng(seed), [running.text(6000)], []
    for _ in range(num_rounds):
        started = []
        for _ in range(rng.integers(1, 4)):
            history = histories[rng.integers(len(histories))][:30_000]
            kept = len(history) if rng.random() < 0.6 else rng.integers(1, len(history))
            tokens = history[:kept] + running.text(rng.choice([0, 30, 700, 5000]))
            started.append(running.add(tokens, int(rng.choice([1, 40]))))
        for _ in range(3):
            running.step()
        if rng.random() < 0.2:
            running.scheduler.finish_requests(started[0].request_id, RequestStatus.FINISHED_ABORTED)
        running.drain()
        histories += [list(request.all_token_ids) for request in started]
        requests += started
    return [running.hits.get(request.request_id) for request in requests]


def test_with_room_to_spare_every_hit_is_that_of_vllms_own_order(server):
    hits, plain = (branch_at_random(server(40, plain=plain), 0, 25) for plain in (False, True))
    assert hits == plain and sum(map(bool, hits)) > 30


def test_a_crowded_pool_loses_no_block(server):
    running = server(1.2)
    branch_at_random(running, 1, 40)
    free = running.pool.free_block_queue.get_all_free_blocks()
    assert sorted(block.block_id for block in free) == list(range(1, running.pool.num_gpu_blocks))
    assert not any(block.ref_cnt for block in free)
    assert running.scheduler.reset_prefix_cache()


def test_what_is_remembered_is_bounded_and_goes_with_the_pool():
    running = Server(core(False), 10 * KEYS)
    for _ in range(40):
        running.ask(running.text(100))
    running.ask(running.text(64_000))
    conversations = weakref.ref(Conversations.of(running.pool))
    remembered = [len(c.checkpoints) for c in conversations()._by_request.values()]
    assert len(remembered) == 32 and max(remembered) == MAX_CHECKPOINTS
    del running
    gc.collect()
    assert conversations() is None


@pytest.mark.slow
def test_three_conversations_hit_through_the_engine_with_mlx_lms_logits(checkpoint):
    # As in the 27B, three layers in four are recurrent, and a state fills a block of 832 tokens.
    shapes = {"num_hidden_layers": 4, "full_attention_interval": 4, "num_attention_heads": 1}
    shapes |= {"num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 32768}
    shapes |= {"linear_num_key_heads": 1, "linear_num_value_heads": 12}
    shapes |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    options = {"max_model_len": 20_480, "max_num_batched_tokens": STEP, "block_size": 64}
    options |= {"num_gpu_blocks_override": int(1.5 * KEYS / 832)}
    with engine(checkpoint("qwen3_5", **shapes), **options) as running:
        assert running.core.scheduler.block_size == 832
        histories, hits = [prompt(seed, 19_600) for seed in range(3)], []
        for turn in range(3):
            for index, tokens in enumerate(histories):
                tokens += prompt(10 * turn + index + 3, 130)
                serve = running.check if turn == 2 else running.generate
                (output,) = serve([tokens])
                hits.append(output.num_cached_tokens / len(tokens))
                tokens += output.outputs[0].token_ids
        assert max(hits[:3]) == 0 and min(hits[3:]) >= 0.85
