"""What `vllm serve` drafts with when it is given no --speculative-config, and when it does not."""

import json
import logging
import re
import shutil
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
import pytest
from vllm import AsyncEngineArgs, EngineArgs
from vllm.v1.spec_decode.dynamic.utils import build_dynamic_sd_schedule_lookup

from metal_plugin.cache.layers import StateLayer
from metal_plugin.cache.profile import MemoryProfile
from metal_plugin.cli import doctor
from metal_plugin.features.spec_decode.ngram import NgramDrafter
from metal_plugin.models.families.known_drafters import KNOWN_DRAFTERS, KnownDrafter, known_drafter
from metal_plugin.platform import auto_draft
from metal_plugin.worker import planning
from metal_plugin.worker.draft_room import fit_draft_widths, has_draft_room
from tests.support import block_drafters, drafts
from tests.support.arguments import serve_arguments
from tests.support.engine import DEFAULTS, engine, prompt, reference_model
from tests.support.server import SMOL

AUTO = {"additional_config": {"auto_draft": True}}


@pytest.fixture
def log(monkeypatch):
    """All that is logged. A handler would not last, since vLLM configures logging anew."""
    seen = SimpleNamespace(text="", warnings=[])

    def keep(logger, record):
        seen.text += record.getMessage() + "\n"
        if record.levelno >= logging.WARNING and re.search("(?i)draft|specul", record.getMessage()):
            seen.warnings.append(record.getMessage())

    monkeypatch.setattr(logging.Logger, "callHandlers", keep)
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "INFO")  # The doctor would lower it for good.
    return seen


@pytest.fixture
def published(tmp_path, monkeypatch):
    """Puts a model and its drafter in a cache, as an earlier start would have, with the Hub off."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))

    def cache(name, folder):
        root, commit = tmp_path / f"hub/models--maker--{name}", "0" * 40
        (root / "refs").mkdir(parents=True)
        (root / "refs/main").write_text(commit)
        return shutil.copytree(folder, root / "snapshots" / commit)

    def publish(model, method, drafter):
        monkeypatch.setitem(KNOWN_DRAFTERS, "maker/model", KnownDrafter(method, "maker/drafter"))
        cache("model", model)
        return drafter and cache("drafter", drafter)

    return publish


@pytest.fixture
def head(tmp_path):
    return drafts.save(tmp_path / "head", *drafts.qwen_head())


def configure(model, **options):
    return EngineArgs(str(model), **DEFAULTS | AUTO | options).create_engine_config()


def test_the_server_copies_by_default_and_the_library_does_not(checkpoint, log):
    def served(*flags):
        args = serve_arguments(checkpoint("llama"), "--skip-tokenizer-init", *flags)
        return AsyncEngineArgs.from_cli_args(args).create_engine_config().speculative_config

    spec = served()
    assert (spec.method, spec.num_speculative_tokens, spec.prompt_lookup_min) == ("ngram", 15, 3)
    assert "Drafting: copies" in log.text and not log.warnings
    assert served("--additional-config", '{"auto_draft": false}') is None
    assert served("--spec-method", "ngram", "--spec-tokens", 2).num_speculative_tokens == 2
    assert configure(checkpoint("llama"), additional_config={}).speculative_config is None
    with pytest.raises(ValueError, match="auto_draft='no'"):
        served("--additional-config", '{"auto_draft": "no"}')


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"runner": "pooling"}, "not a model that continues text"),
        ({"pipeline_parallel_size": 2}, "--pipeline-parallel-size"),
        ({"logits_processors": ["some.module:Processor"]}, "--logits-processors"),
        ({"scheduler_cls": "vllm.v1.core.sched.scheduler.Scheduler"}, "--scheduler-cls"),
        ({"max_num_batched_tokens": 3, "max_num_seqs": 1}, "no room"),
    ],
)
def test_it_stays_off_beside_a_flag_that_conflicts(checkpoint, log, options, reason):
    assert configure(checkpoint("llama"), **options).speculative_config is None
    assert "Drafting: off, since" in log.text and reason in log.text


@pytest.mark.parametrize(
    ("options", "width"),
    [
        ({"block_size": 8}, 7),
        ({"max_num_batched_tokens": 16, "max_num_seqs": 16}, 4),
        ({"enable_lora": True, "max_num_batched_tokens": 64, "max_num_seqs": 64}, 15),
        ({"tensor_parallel_size": 2}, 15),
    ],
)
def test_it_fits_itself_to_other_flags(checkpoint, options, width):
    assert configure(checkpoint("llama"), **options).num_speculative_tokens == width


def test_a_block_drafter_lowers_no_limit_on_requests(checkpoint, tmp_path, log):
    drafter = block_drafters.save(tmp_path, block_drafters.config("dflash2", "qwen3"))
    options = block_drafters.options("dflash2", drafter, 15) | {"max_num_batched_tokens": 64}
    for given in (None, 8):
        config = configure(checkpoint("qwen3"), max_num_active_seqs=given, **options)
        assert config.scheduler_config.max_num_active_seqs == given and not log.warnings


@pytest.mark.parametrize("place", ["inside", "beside", "stripped"])
def test_mtp_weights_are_used_only_if_the_files_hold_them(checkpoint, tmp_path, log, place):
    folder = drafts.qwen_with_head(tmp_path / "model", original=False)
    weights = mx.load(str(folder / "model.safetensors"))
    mx.eval(weights)
    if place != "inside":
        index = {"weight_map": dict.fromkeys(weights, "model.safetensors")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        own = {name: weights.pop(name) for name in list(weights) if "mtp." in name}
        mx.save_safetensors(folder / "model.safetensors", weights)
    if place == "beside":
        mx.save_safetensors(folder / "mtp.safetensors", own)
    method = configure(folder).speculative_config.method
    assert method == ("ngram" if place == "stripped" else "mtp") and not log.warnings


def test_only_releases_and_their_conversions_have_a_known_drafter():
    for name in ("Qwen/Qwen3.8-27B", "mlx-community/Qwen3.8-27B-4bit"):
        assert known_drafter(name) == ("dflash", "z-lab/Qwen3.8-27B-DFlash2")
    assert known_drafter("mlx-community/gpt-oss-20b-MXFP4-Q8").model == "z-lab/gpt-oss-20b-DFlash"
    assert "26B-A4B-it-assistant" in known_drafter("mlx-community/gemma-4-26b-a4b-it-4bit").model
    others = ("someone/Qwen3.8-27B", "mlx-community/Qwen3.8-27B-Uncensored-4bit", "Qwen3.8-27B")
    assert not any(map(known_drafter, (*others, "Qwen/Qwen3.5-9B-Base")))


@pytest.mark.parametrize("method", ["mtp", "dflash"])
def test_a_published_drafter_runs_no_code_and_the_doctor_plans_for_it(
    checkpoint, published, head, log, capsys, tmp_path, method
):
    if method == "dflash":
        head = block_drafters.save(tmp_path / "block", block_drafters.config("dflash2", "qwen3_5"))
    config = json.loads((head / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "code.Config"}
    (head / "config.json").write_text(json.dumps(config))
    (head / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    published(checkpoint("qwen3_5"), method, head)
    with engine("maker/model", trust_remote_code=True, **AUTO) as running:
        assert running.drafter.modules and "Drafting: maker/drafter" in log.text
        assert running.worker.model_config.trust_remote_code
        running.reference = reference_model(checkpoint("qwen3_5"))
        running.check([prompt(0, 20)])
        weights = running.worker.plan.weights
    assert not (tmp_path / "ran").exists() and not log.warnings

    capsys.readouterr()
    with mock.patch("metal_plugin.platform.model_argument.check_tokenizer_folder"):
        assert doctor.run("maker/model", None, as_json=True) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["drafting"]["model"] == "maker/drafter" and report["plan"]["weights"] == weights


@pytest.mark.slow
def test_a_drafter_comes_from_the_hub_like_the_model(monkeypatch, log):
    monkeypatch.setitem(KNOWN_DRAFTERS, SMOL, KnownDrafter("draft_model", SMOL))
    with engine(SMOL, **AUTO) as running:
        assert running.drafter.modules and not log.warnings


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("missing", "nor in the cache"),
        ("mismatched", "hidden size"),
        ("no extra", "needs mlx-vlm"),
        ("damaged", "truncated or damaged"),
        ("short", "limit the context to 64"),
        ("large", "leave a context of under"),
    ],
)
def test_a_bad_drafter_costs_one_warning(
    checkpoint, published, tmp_path, monkeypatch, log, fault, cause
):
    rope = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}
    changes = {
        "mismatched": {"hidden_size": 128},
        "short": {"rope_scaling": rope, "max_position_embeddings": 64},
        "large": {"intermediate_size": 2**30},
    }
    config = block_drafters.config("dflash2", "qwen3_5")
    drafter = block_drafters.save(tmp_path / "block", config)
    (drafter / "config.json").write_text(json.dumps(config | changes.get(fault, {})))
    if fault == "no extra":
        monkeypatch.setattr("metal_plugin.models.families.aux_drafters.has_vlm", lambda: False)
    elif fault == "damaged":
        (drafter / "model.safetensors").write_bytes(b"short")
    published(checkpoint("qwen3_5"), "dflash", None if fault == "missing" else drafter)
    config = configure("maker/model")
    (warning,) = log.warnings
    assert "Not drafting with maker/drafter" in warning and cause in warning
    assert config.speculative_config.method == "ngram"
    assert config.model_config.max_model_len == DEFAULTS["max_model_len"]


def test_a_drafter_that_fails_in_the_worker_leaves_copies(checkpoint, published, head, log):
    shutil.copy(checkpoint("llama") / "model.safetensors", head)
    published(checkpoint("qwen3_5"), "mtp", head)
    with engine("maker/model", enable_sleep_mode=True, **AUTO) as running:
        running.llm.sleep()
        running.llm.wake_up()
        assert isinstance(running.drafter, NgramDrafter)
        running.reference = reference_model(checkpoint("qwen3_5"))
        running.check([prompt(0, 5) * 4])
    (warning,) = log.warnings
    assert "copies alone" in warning


def test_a_state_that_cannot_be_rewound_is_served_without_drafts(checkpoint, log):
    options = {"auto_draft": True, "model_tier": "per sequence"}
    with engine(checkpoint("qwen3_5"), additional_config=options) as running:
        assert not has_draft_room(running.worker.vllm_config)
        running.check([prompt(0, 5) * 4])
    assert "cannot be rewound" in log.text


def test_copies_give_way_to_a_context_that_needs_their_memory(checkpoint, log):
    config = configure(checkpoint("llama"), kv_cache_memory_bytes=None)
    features = auto_draft.enabled_features(config)
    profile = planning.sketch_profile(features, auto_draft.model_loader(features, config))
    config.cache_config.kv_cache_layout, device = auto_draft.LAYOUT, auto_draft.read_device()
    # The logits of a prompt and of the requests fit, and those of a step of drafts do not.
    profile = profile._replace(num_logits=device.working_set // 3000)
    plan, _ = planning.apply_plan(profile, auto_draft.selected_backend(), device, config)
    assert plan.context == DEFAULTS["max_model_len"] and not has_draft_room(config)
    (warning,) = log.warnings
    assert "without drafts" in warning


@pytest.mark.parametrize(("step", "block", "chunk"), [(2048, 0, 128), (1024, 1008, 0), (128, 0, 0)])
def test_the_reserved_rows_leave_every_decode_and_a_prefill_their_room(
    checkpoint, step, block, chunk
):
    config = configure(checkpoint("llama"), max_num_batched_tokens=step, max_num_seqs=64)
    config.scheduler_config.long_prefill_token_threshold = chunk
    config.cache_config.block_size, config.cache_config.enable_prefix_caching = block or 16, True
    layers = [mock.Mock(StateLayer)] if block else []
    fit_draft_widths(config, MemoryProfile(layers, 0, 0, 0, draft_rows=48))
    table = config.speculative_config.num_speculative_tokens_per_batch_size
    widths = build_dynamic_sd_schedule_lookup(table, 64, 15)
    assert widths[1] == 15 and widths[48] == 0 and (widths[5] == 15) == (step == 2048)
    for num_reqs in range(2, 65):
        left = step - num_reqs * (1 + widths[num_reqs])
        assert left >= max(chunk, step * 3 // 4 - num_reqs)
        assert not block or left // block == (step - num_reqs) // block
