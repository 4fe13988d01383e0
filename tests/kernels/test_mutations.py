"""Breaks each shader in several ways, and requires the start-up check to catch every one.

The layers are those of real models, in bfloat16. A mutation counts as caught only if it compiles,
runs, and gives a result that is wrong by at least twice the tolerance.
"""

import re
from pathlib import Path

import pytest

from metal_plugin.kernels import shaders
from metal_plugin.kernels.selfcheck.compare import TOLERANCE, KernelMismatch
from tests.kernels.real_layers import (
    REAL_MODELS,
    break_shader,
    check_fused,
    check_layer,
    real_layers,
)
from tests.support.backends import SHADERS

# Each layer is a model, the index of one of its kinds of layer, and the bits of its cache.
LAYERS = {
    "full": ("Qwen3-4B", 0),
    "8 bits": ("Qwen3-4B", 0, 8),
    "4 bits": ("Qwen3-4B", 0, 4),
    "delta": ("Qwen3.5-27B", 0),
    "large blocks": ("Qwen3.5-27B", 1),
    "window 128": ("gpt-oss-20b", 0),
    "sinks": ("gpt-oss-20b", 1),
    "window 1024": ("Gemma 4 31B", 0),
    "heads of 512": ("Gemma 4 31B", 1),
    "window 4096": ("Gemma 2 9B", 0),
    "soft cap": ("Gemma 2 9B", 1),
    "latent": ("Kimi-K2", 0),
    "latent 8 bits": ("Kimi-K2", 0, 8),
}
# Each of these is a model and one of its fused kernels.
FUSED = {
    "fused delta": ("Qwen3.5-27B", "delta"),
    "softmax first": ("Qwen3.5-35B-A3B", "router"),
    "softmax last": ("gpt-oss-20b", "router"),
    "affine": ("Qwen3.5-35B-A3B", "experts"),
    "mxfp4": ("gpt-oss-20b", "experts"),
}
WINDOWS = ("window 128", "window 1024", "window 4096")
QUANTIZED = ("8 bits", "4 bits")
CAP = "attn_params[1] * precise::tanh(score / attn_params[1])"
COPIED = "page_of<PAGE_WORDS>(slab, pairs[2 * pair])[word]"

# For each shader and fault: a piece of the source, what replaces it, and the layers to check.
MUTATIONS = {
    "attend": {
        "no soft cap": ("if (SOFT_CAP)", "if (false)", "soft cap", "window 4096"),
        "twice the soft cap": (CAP, f"2.0f * {CAP.replace('(score', '(0.5f * score')}", "soft cap"),
        "no window": ("WINDOW", "0", *WINDOWS),
        "window one too long": ("WINDOW", "(WINDOW + 1)", *WINDOWS),
        "window one too short": ("WINDOW", "(WINDOW - 1)", *WINDOWS),
        "mask one too long": ("distance < WINDOW", "distance <= WINDOW", *WINDOWS),
        "starts one key late": ("- WINDOW + 1", "- WINDOW + 2", "window 128"),
        "no sinks": ("SINKS && owns_sink", "false", "window 128", "sinks"),
        "sink in every partition": ("SINKS && owns_sink", "SINKS", "sinks"),
        "another head's sink": ("sinks[kv_head * GROUP + ", "sinks[", "sinks"),
        "sees the next token": ("distance >= 0", "distance >= -1", "full", "soft cap"),
        "misses its own token": ("distance >= 0", "distance > 0", "heads of 512", "latent"),
        "no rescaling": ("total[f] *= decay;", "", "full"),
        "no rotary part": ("dim < QUERY_SIZE ? attn", "dim < KEY_SIZE ? attn", "latent"),
        "write is lost": ("WRITES && first_row == 0", "false && first_row == 0", "full"),
        "reads a stale key": ("key_row = fresh_key;", "", "full"),
        "first block only": ("table + position / BLOCK", "table", "large blocks"),
        "one scale for all groups": (" || STARTS_GROUP(chunk)", "", "latent 8 bits"),
        "the keys' scale for values": (
            "SCALING(value_rows[k], VALUE_AT + chunk)",
            "SCALING(value_rows[k], chunk)",
            *QUANTIZED,
        ),
        "lse without its sum": (" + precise::log(denominator)", "", "full"),
    },
    "attend_rows": {
        "no soft cap": ("if (SOFT_CAP)", "if (false)", "soft cap"),
        "no scale": ("attn_params[0] * share", "share", "full"),
        "window one too long": ("WINDOW", "(WINDOW + 1)", *WINDOWS),
        "window one too short": ("WINDOW", "(WINDOW - 1)", "window 128"),
        "mask one too long": ("distance < WINDOW", "distance <= WINDOW", "window 128"),
        "starts one key late": ("- WINDOW + 1", "- WINDOW + 2", "window 128"),
        "no sinks": ("SINKS && jobs[job + 7] != 0", "false", "sinks"),
        "sink in every partition": ("SINKS && jobs[job + 7] != 0", "SINKS", "sinks"),
        "another head's sink": ("sinks[head]", "sinks[head % GROUP]", "sinks"),
        "sees the next token": ("distance >= 0", "distance >= -1", "full"),
        "misses its own token": ("distance >= 0", "distance > 0", "heads of 512"),
        "no rescaling": ("total *= decay;", "", "full"),
        "output not rescaled": ("output[c][i] *= decay;", "", "full"),
        "values in another order": ("lane_row / 2 + lane_row % 2 * 4", "lane_row", "full"),
        "half a head's score": ("s < SPLITS", "s < 1", "heads of 512"),
        "one tile of rows": ("int(threadgroup_position_in_grid.y)", "0", "large blocks"),
        "first block only": ("table + position / BLOCK", "table", "full"),
        "the keys' scale for values": (
            "SCALING(cache_row, offset + dim)",
            "SCALING(cache_row, dim)",
            *QUANTIZED,
        ),
        "lse without its sum": (" + precise::log(denominator)", "", "full"),
    },
    "merge": {
        "drops a partition": ("part = split;", "part = split + 1;", "full"),
        "equal shares": ("precise::exp(lse[at] - peak) / total", "1.0f / float(count)", "full"),
        "not normalised": (" / total", "", "full"),
        "ignores the stride": ("long(merge_table[3 * token + 1]) * HEADS", "HEADS", "full"),
        "one partition for each SIMD group": ("part += SPLITS", "part += count", "full"),
        "one partition for each lane": ("part += 32", "part += count", "full"),
        "overflows": ("peak = simd_max(peak);", "peak = 0.0f;", "full"),
    },
    "write": {
        "keys are lost": ("row[dim] = keys", "(void)keys", "full"),
        "values are lost": ("row[dim] = values", "(void)values", "latent"),
        "one head's data": ("KV_HEADS + head", "KV_HEADS", "full"),
        "slot off by one": ("slot % BLOCK", "(slot + 1) % BLOCK", "full"),
        "last element is lost": (
            "} else {",
            "} else if (dim < KEY_SIZE + VALUE_SIZE - 1) {",
            "full",
        ),
    },
    "quantize": {
        "scale and bias swapped": ("half2(scale, bias)", "half2(bias, scale)", *QUANTIZED),
        "rounds down": ("level = rint(", "level = -0.4f + (", "4 bits"),
        "codes reversed": ("(i * BITS)", "((PER_WORD - 1 - i) * BITS)", *QUANTIZED),
        "half the group's range": ("i < size;", "i < size / 2;", *QUANTIZED),
        "one head's data": ("KV_HEADS + head", "KV_HEADS", "8 bits"),
        "last word is lost": ("word < size / PER_WORD", "word < size / PER_WORD - 1", "4 bits"),
    },
    "gather": {
        "off by one": ("key_range[1] + index", "max(key_range[1] + index - 1, 0)", "full"),
        "ignores the start": ("key_range[1] + index", "index", "window 128"),
        "another sequence's table": ("key_range[0] + position / BLOCK", "0", "full"),
        "first block only": (" + position / BLOCK", "", "large blocks"),
        "one head's data": ("BLOCK], head,", "BLOCK], 0,", "full"),
        "one scale for all groups": ("SCALING(row, dim)", "SCALING(row, 0)", *QUANTIZED),
    },
    "delta": {
        "never stores its state": ("after >= 0 &&", "false &&", "delta"),
        "never updates its state": ("state[i] += key[i] * change;", "", "delta"),
        "never loads its state": ("before >= 0 &&", "false &&", "delta"),
        "no gate": ("state[i] *= float(gates[at * GATES + dim % GATES]);", "", "delta"),
        "no beta": (" * float(betas[at])", "", "delta"),
        "recalls nothing": (" - simd_sum(recalled)", "", "delta"),
        "wrong key head": ("head / (HEADS / KEY_HEADS)", "head % KEY_HEADS", "delta"),
        "repeats the first token": ("query_len[0] + step", "query_len[0]", "delta"),
        "stores what it should discard": (
            "state_indices[2 * sequence + 1]",
            "max(int(state_indices[2 * sequence + 1]), before)",
            "delta",
        ),
    },
    "delta_layer": {
        name: (old, new, "fused delta")
        for name, (old, new) in {
            "never stores its state": ("after >= 0 && 32", "false && 32"),
            "never stores its window": ("if (after >= 0) {", "if (false) {"),
            "never loads its state": ("before >= 0 &&", "false &&"),
            "never loads its window": ("before < 0 ?", "true ?"),
            "reads block 0 for zeros": ("before >= 0 &&", ""),
            "stores in block 0": ("after >= 0 && 32", "32"),
            "taps reversed": ("channel * TAPS + i", "channel * TAPS + TAPS - 1 - i"),
            "no SiLU": ("T(sum / (1.0f + precise::exp(-sum)))", "T(sum)"),
            "no dt_bias": (" + constants[HEADS + head]", ""),
            "one head's decay": ("decays[step * GROUP + row / VALUE_SIZE]", "decays[step * GROUP]"),
            "no beta": (" * beta;", ";"),
            "queries not scaled": ("float(KEY_SIZE) : 1.0f", "1.0f : 1.0f"),
            "folds the wrong rows": ("tape_row + (step)", "step"),
            "folds the new rows": ("float(tape[", "float(projected["),
            "folds nothing": ("spans[6 * sequence + 4]", "0"),
            "stores its drafts": (" - spans[6 * sequence + 2]", ""),
            "stores one draft": (
                "num_steps - 1 - spans[6 * sequence + 2]",
                "min(num_steps - 1, num_steps - spans[6 * sequence + 2])",
            ),
            "a folded row's output": ("(num_folded + which / GROUP)", "(which / GROUP)"),
            "no norm's weight": (" * constants[2 * HEADS + dim]", ""),
            "no barrier": ("threadgroup_barrier(mem_flags::mem_threadgroup);", ""),
        }.items()
    },
    "route": {
        "tie goes to the lower": (
            "simd_max(best == top ? float(best_id) : 0.0f)",
            "-simd_max(best == top ? -float(best_id) : -1e4f)",
            "softmax first",
            "softmax last",
        ),
        "one expert again and again": ("== winner ?", "== -1 ?", "softmax first"),
        "not normalised": ("NORMALIZE ?", "false ?", "softmax first", "softmax last"),
        "overflows": ("peak = simd_max(peak);", "peak = 0.0f;", "softmax first"),
        "one row's logits": ("row * EXPERTS + ", "", "softmax first"),
        "never the last expert": ("< EXPERTS &&", "< EXPERTS - 1 &&", "softmax first"),
    },
    "experts_up": {
        "the wrong expert": ("expert_ids[choice]", "expert_ids[0]", "affine"),
        "only an expert's first rows": (
            "next = take_choices",
            "next = NO_CHOICE; take_choices",
            "affine",
        ),
        "gate and up swapped": ("gate_words, gate_scales", "up_words, gate_scales", "affine"),
        "no bias": ("HAS_BIAS ? float(up_bias", "false ? float(up_bias", "mxfp4"),
        "no clamp": ("gate > limit ? limit : gate", "gate", "mxfp4"),
        "no 1 added": (": up) + 1.0f", ": up)", "mxfp4"),
    },
    "experts_down": {
        "the wrong expert": ("expert_ids[choice]", "expert_ids[0]", "affine"),
        "equal weights": (" * float(weights[own])", " / float(TOP_K)", "affine"),
        "drops an expert": ("other = 0", "other = 1", "affine"),
        "no shared expert": ("if (HAS_SHARED)", "if (false)", "affine"),
        "one row's shared gate": ("shared_gate[row]", "shared_gate[0]", "affine"),
        "no bias": ("HAS_BIAS ?", "false ?", "mxfp4"),
        "no barrier": ("threadgroup_barrier(mem_flags::mem_threadgroup);", "", "affine"),
    },
    "matvec": {
        "no bias": (" + input_sum * offset[r]", "", "affine"),
        "one row's input": ("long(taken[n] / SHARING) * SIZE + ", "", "affine"),
        "skips a choice": ("expert, next + 1,", "expert, next + 9,", "affine"),
        "one scale for a row": (" + start / GROUP", "", "affine"),
        "the first chunks only": ("start += CHUNK * 32", "start += SIZE", "affine"),
        "half a chunk's words": ("chunk[i]", "chunk[0]", "affine"),
        "no sign": ("(code & 8u) << 12 | ", "", "mxfp4"),
        "drops the last chunk": ("start < SIZE;", "start < SIZE / 512 * 512;", "mxfp4"),
    },
    "read_state": {
        "always zeros": ("block >= 0", "false", "delta"),
        "ones for zeros": ("T(0.0f)", "T(1.0f)", "delta"),
        "the block to write": ("2 * sequence]", "2 * sequence + 1]", "delta"),
        "ignores the array's offset": (" + AT_WORD", "", "delta"),
        "one sequence's state": ("2 * sequence]", "0]", "delta"),
    },
    "write_state": {
        "write is lost": ("block >= 0", "false", "delta"),
        "skips block 0": ("block >= 0", "block > 0", "delta"),
        "ignores the array's offset": (" + AT_WORD", "", "delta"),
        "one sequence's state": ("long(sequence) * SIZE + ", "", "delta"),
        "last element is lost": ("block >= 0", "block >= 0 && index < SIZE - 1", "delta"),
    },
    "copy": {
        "copy is lost": ("pairs[2 * pair])", "pairs[2 * pair + 1])", "full", "delta"),
        "half a page": (COPIED, f"word < PAGE_WORDS / 2 ? {COPIED} : 0u", "full"),
        "last 16 bytes are lost": (COPIED, f"word < PAGE_WORDS - 4 ? {COPIED} : 0u", "full"),
        "half of each word": (COPIED, f"{COPIED} & 65535u", "full"),
        "off by one word": ("pair])[word]", "pair])[max(word - 1, 0)]", "full"),
    },
    "common": {
        "no bias": (" + scaling.y", "", *QUANTIZED),
        "heads overlap": ("(head) * BLOCK + ", "(head) + ", "full"),
        "sums half a row": ("return x + simd_shuffle_xor(x, ushort(8));", "return x;", "full"),
    },
}
# These run in the ordinary suite, and the rest only with the slow tests.
ORDINARY = {
    "attend: no soft cap: soft cap",
    "attend: window one too long: window 128",
    "delta: never stores its state: delta",
    "route: tie goes to the lower: softmax first",
}


def _cases():
    for shader, faults in MUTATIONS.items():
        for fault, (old, new, *layers) in faults.items():
            for layer in layers:
                name = f"{shader}: {fault}: {layer}"
                marks = () if name in ORDINARY else pytest.mark.slow
                yield pytest.param(shader, old, new, layer, id=name, marks=marks)


def check(backend, layer):
    if layer in FUSED:
        return check_fused(backend, *FUSED[layer])
    return check_layer(backend, *LAYERS[layer])


def test_every_shader_is_broken_in_five_ways():
    names = {path.stem for path in Path(shaders.__file__).parent.glob("*.metal")}
    assert set(MUTATIONS) == names
    assert all(len(MUTATIONS[name]) >= 5 for name in names - {"common"})
    assert all(case.values[1] in shaders.source(case.values[0]) for case in _cases())
    assert {case.id for case in _cases() if not case.marks} == ORDINARY


@pytest.mark.parametrize("backend", SHADERS)
@pytest.mark.parametrize(("shader", "old", "new", "layer"), list(_cases()))
def test_the_check_catches(monkeypatch, record_property, backend, shader, old, new, layer):
    break_shader(monkeypatch, shader, old, new)
    with pytest.raises(KernelMismatch) as caught:
        check(backend, layer)
    error = float(re.search(r"off by (\S+)", str(caught.value))[1])
    assert not error < 2 * TOLERANCE  # The negation also accepts an error of NaN.
    record_property("error", error)


@pytest.mark.slow
@pytest.mark.parametrize("backend", SHADERS)
@pytest.mark.parametrize(
    ("model", "bits"),
    [*((model, 0) for model in REAL_MODELS), ("Qwen3-4B", 8), ("Qwen3-4B", 4), ("Kimi-K2", 8)],
)
def test_rounding_stays_far_below_the_tolerance(record_property, backend, model, bits):
    layers, _ = real_layers(model, bits)
    error = max(check_layer(backend, model, index, bits) for index in range(len(layers)))
    record_property("error", f"{error:.4f}")
    # MLX's unfused attention, which Gemma 4's heads of 512 take, rounds the scores to bfloat16.
    assert error <= TOLERANCE / (2.5 if model == "Gemma 4 31B" else 3)


@pytest.mark.slow
@pytest.mark.parametrize("backend", SHADERS)
@pytest.mark.parametrize("layer", FUSED)
def test_rounding_stays_far_below_it_in_the_fused_kernels(record_property, backend, layer):
    record_property("error", f"{(error := check(backend, layer)):.4f}")
    assert error <= TOLERANCE / 3
