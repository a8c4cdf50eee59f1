"""Data at URLs. One rank asks the servers what there is, so that all ranks read the same versions of the same files."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from hf_clm.config import sources
from hf_clm.config.arguments import DataArguments, ModelArguments
from hf_clm.data.preparation import cache_folder
from hf_clm.data.store import usage
from hf_clm.errors import raise_all
from hf_clm.system import console, ranks, urls
from hf_clm.system.remote import listings

Found = TypeVar("Found")

_GB = 10**9


def discovered(
    discover: Callable[[], Found], options: DataArguments, model_options: ModelArguments, commits: Mapping[str, str]
) -> Found:
    """What `discover` returns, once URLs can be read. Every rank must call this."""
    access = urls.Access(
        cache=cache_folder(model_options.cache_dir).absolute(),
        cache_bytes=int(options.remote_cache_gb * _GB),
        token=model_options.token,
        commits=commits,
        hold=usage.hold,
    )
    urls.begin_job(access)
    given = {"train_file": options.train_file, "validation_file": options.validation_file}
    if not any(sources.urls_in(given)):
        # A replay may have left the URLs out.
        names_its_data = options.train_file or options.dataset_name or options.datasets
        if names_its_data and options.remote_cache_gb != DataArguments.remote_cache_gb:
            console.note("remote_cache_gb has no effect: neither train_file nor validation_file has a URL.")
        return ranks.local_main_first(discover)

    found: list[Found] = []

    def discover_and_list() -> listings.Listings:
        listings.current().look_ahead(sources.urls_in(given))
        raise_all([problem for key, value in given.items() for problem in sources.missing_urls(key, value)])
        found.append(discover())
        return listings.current().with_access(urls.Access())  # The token stays here.

    listed = ranks.run_and_share(discover_and_list, here=ranks.is_main())
    if not found:
        listings.replace(listed.with_access(access))
    return ranks.local_main_first(lambda: found[0] if found else discover())
