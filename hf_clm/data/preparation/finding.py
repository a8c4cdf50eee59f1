"""Finding a run's sources, with those that are tokens already."""

from collections.abc import Mapping

from hf_clm.config.arguments import DataArguments
from hf_clm.data.prepared import finding as prepared
from hf_clm.data.reading import discovery
from hf_clm.data.reading.discovery import ObjectInputs, Sources
from hf_clm.data.reading.wanted import Finder
from hf_clm.data.token_files import finding as token_files
from hf_clm.data.token_files import idle_settings

# Each kind of `TokenizedSource` has one. They are asked in this order, and what none of them takes is read as rows.
FINDERS: list[Finder] = [prepared.find, token_files.find]


def discover(
    options: DataArguments,
    hub: Mapping[str, str | None],
    evaluate: bool,
    train_set: ObjectInputs | Sources | None = None,
    eval_set: ObjectInputs | Sources | None = None,
) -> Sources:
    sources = discovery.discover(options, hub, evaluate, train_set=train_set, eval_set=eval_set, finders=FINDERS)
    idle_settings.review(options, sources, evaluate)
    return sources
