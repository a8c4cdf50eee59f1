"""Finding a run's sources, with those that are tokens already."""

from collections.abc import Mapping
from typing import Any

from hf_clm.config.arguments import DataArguments
from hf_clm.data.reading import discovery
from hf_clm.data.reading.discovery import ObjectInputs, Sources
from hf_clm.data.reading.wanted import Finder

# Each kind of `TokenizedSource` has one. They are asked in this order, and what none of them takes is read as rows.
FINDERS: list[Finder] = []


def discover(
    options: DataArguments,
    hub: Mapping[str, Any],
    evaluate: bool,
    train_set: ObjectInputs | Sources | None = None,
    eval_set: ObjectInputs | Sources | None = None,
) -> Sources:
    return discovery.discover(options, hub, evaluate, train_set=train_set, eval_set=eval_set, finders=FINDERS)
