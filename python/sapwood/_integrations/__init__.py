"""Joins registration up with other libraries, none of which it imports."""

from sapwood._declare import adapters, registry
from sapwood._fast import packing
from sapwood._integrations import autofit, export, flax

adapters.awaiting_import["autofit"] = autofit.AutofitAdapter
adapters.awaiting_import["autoarray"] = autofit.AutoarrayAdapter

export.on_registration(registry.specs[packing.Packed])
registry.observers += [export.on_registration, flax.catch_up]
packing.observers.append(flax.catch_up)
