"""vLLM's real scheduler and block pool on a real model's shapes, with no model behind them."""

import copy
from collections import deque
from dataclasses import replace
from itertools import count

import numpy as np
from vllm import SamplingParams
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from tests.support.dry import dry_drafting_engine, dry_engine
from tests.support.real_shapes import DFLASH2, MODELS

_ids = count()


def started_core(name, drafts, **options):
    """Return the core of an engine that has stopped. Its configs are those of a Mac's."""
    config = MODELS[name][0]
    engine = dry_engine(config, **options)
    if drafts:
        engine = dry_drafting_engine(config, DFLASH2[name], "dflash", 7, **options)
    with engine as running:
        return running.core


class Server:
    """A fresh scheduler like `core`'s, with a pool of `pool_tokens` tokens' keys and values.

    With `shared`, it cuts prefills as `vllm serve` does. With `plain`, vLLM alone orders the pool.
    """

    def __init__(self, core, pool_tokens, shared=False, plain=False):
        old, config = core.scheduler, copy.copy(core.vllm_config)
        num_blocks = int(pool_tokens / old.block_size)
        config.cache_config = copy.copy(config.cache_config)
        config.cache_config.num_gpu_blocks = num_blocks
        config.scheduler_config = copy.copy(config.scheduler_config)
        if shared:
            config.scheduler_config.long_prefill_token_threshold = 128
        self.scheduler = type(old)(
            config,
            replace(old.kv_cache_config, num_blocks=num_blocks),
            old.structured_output_manager,
            old.block_size,
            old.hash_block_size,
        )
        self.pool = self.scheduler.kv_cache_manager.block_pool
        if plain:
            for manager in self.scheduler.kv_cache_manager.coordinator.single_type_managers:
                manager._reports = False
        self.hasher, self.in_flight = core.request_block_hasher, deque()
        self.hits, self.rng = {}, np.random.default_rng(0)

    def text(self, length):
        return self.rng.integers(3, 50_000, length).tolist()

    def add(self, tokens, reply=1):
        params = SamplingParams(max_tokens=reply, ignore_eos=True)
        request = Request(str(next(_ids)), list(tokens), params, None, block_hasher=self.hasher)
        self.scheduler.add_request(request)
        return request

    def step(self):
        """Schedule a step and finish the one before, as asynchronous scheduling does."""
        step = self.scheduler.schedule()
        for new in step.scheduled_new_reqs:
            self.hits.setdefault(new.req_id, new.num_computed_tokens)
        req_ids = list(step.num_scheduled_tokens)
        sampled = [
            []
            if self.scheduler.requests[req_id].is_prefill_chunk
            else self.text(1 + len(step.scheduled_spec_decode_tokens.get(req_id, ())) // 2)
            for req_id in req_ids
        ]
        output = ModelRunnerOutput(req_ids=req_ids, sampled_token_ids=sampled)
        self.in_flight.append((step, output))
        if len(self.in_flight) > 1:
            self.scheduler.update_from_output(*self.in_flight.popleft())

    def drain(self):
        while self.scheduler.get_num_unfinished_requests():
            self.step()
        self.settle()

    def settle(self):
        while self.in_flight:
            self.scheduler.update_from_output(*self.in_flight.popleft())

    def ask(self, tokens, reply=1):
        """Serve one request, and return how many of its tokens hit."""
        request = self.add(tokens, reply)
        self.drain()
        return self.hits[request.request_id]

    def converse(self, prompts, turns, message, reply, at_once=False, keeps_replies=True):
        """Continue each of `prompts` in place. Return the share of later turns' tokens that hit."""
        later = []
        for turn in range(turns):
            requests = []
            for tokens in prompts:
                tokens += self.text(message if turn else 0)
                requests.append(self.add(tokens, reply))
                if not at_once:
                    self.drain()
            self.drain()
            later += requests if turn else []
            for tokens, request in zip(prompts, requests, strict=True):
                tokens += request.output_token_ids if keeps_replies else self.text(reply // 4)
        hits = sum(self.hits[request.request_id] for request in later)
        return hits / sum(request.num_prompt_tokens for request in later)
