"""What the front says of its models, for /v1/models and /gateway/status."""

import asyncio
from collections import Counter
from importlib.metadata import version
from time import monotonic

from metal_plugin.gateway.catalog import Model, UnknownModel
from metal_plugin.gateway.child import COUNTERS
from metal_plugin.gateway.command import adapter_names
from metal_plugin.gateway.fleet import Fleet
from metal_plugin.gateway.slot import Slot

FORMAT_VERSION = 1  # Raise this when a documented key is removed, or changes its meaning.
_VERSION = version("metal-plugin")


def model_cards(fleet: Fleet, created: int) -> list[dict[str, object]]:
    """Return an entry of OpenAI's list for each model, alias and adapter."""
    return [
        {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "vllm",
            "root": str(model.path),
            "parent": None if name == model.id else model.id,
            "max_model_len": _slot(fleet, model).max_model_len,
        }
        for model in fleet.catalog.models.values()
        for name in (model.id, *model.aliases, *adapter_names(model))
    ]


async def read_status(fleet: Fleet) -> dict[str, object]:
    await asyncio.gather(*(s.child.read_counters() for s in fleet.slots.values() if s.child))
    try:
        default = fleet.catalog.get(None).id
    except UnknownModel:
        default = None
    return {
        "format_version": FORMAT_VERSION,
        "version": _VERSION,
        "time": monotonic(),
        "default_model": default,
        "memory": fleet.memory_status(),
        "models": [model_status(_slot(fleet, model)) for model in fleet.catalog.models.values()],
    }


def model_status(slot: Slot) -> dict[str, object]:
    counters = slot.counters + (slot.child.counters if slot.child else Counter())
    return {
        "id": slot.model.id,
        "aliases": slot.model.aliases,
        "kind": slot.model.kind,
        "size": slot.model.size,
        "state": slot.state,
        "error": slot.error,
        "memory": slot.held,
        "max_model_len": slot.max_model_len,
        "requests": {"running": slot.num_running, "waiting": len(slot.waiters)},
        "counters": {name: counters[name] for name in COUNTERS.values()},
    }


def _slot(fleet: Fleet, model: Model) -> Slot:
    return fleet.slots.get(model.id) or Slot(model)
