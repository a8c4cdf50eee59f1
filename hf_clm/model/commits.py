"""Pinning what comes from the hub to a commit, so that every file, rank and start of a run sees the same."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from huggingface_hub import HfApi

from hf_clm.config.arguments import DataArguments, ModelArguments
from hf_clm.system import console


@dataclass(frozen=True)
class Repository:
    kind: str  # model or dataset
    name: str
    revision: str | None

    def __str__(self) -> str:
        """Its key in a run's identity."""
        return f"{self.kind} {self.name}@{self.revision or 'main'}"


@dataclass
class PinnedArguments(ModelArguments):
    commits: dict[str, str] = field(default_factory=dict)  # by the repository's name

    def revision_of(self, name: str | None) -> str | None:
        return self.commits.get(name or "") or super().revision_of(name)


def repositories(model: ModelArguments, data: DataArguments) -> list[Repository]:
    names = dict.fromkeys([model.model_name_or_path, model.config_name, model.tokenizer_name])
    found = [Repository("model", name, model.revision_of(name)) for name in names if name]
    if data.dataset_name:
        found.append(Repository("dataset", data.dataset_name.removeprefix("hf://datasets/"), data.dataset_revision))
    return [repository for repository in found if not os.path.exists(os.path.expanduser(repository.name))]


def resolve(wanted: list[Repository], options: ModelArguments) -> dict[str, str]:
    """Each repository's commit as it is now, or without a connection as the cache last saw it."""
    commits = {}
    for repository in wanted:
        try:
            commits[str(repository)] = (
                HfApi(token=options.token)
                .resolve_revision(
                    repository.name,
                    repo_type=repository.kind,
                    revision=repository.revision,
                    cache_dir=options.cache_dir,
                )
                .resolved
            )
        except Exception:  # the hub's client has many kinds, and loading it names the cause better
            continue
    return commits


def pinned(options: ModelArguments, wanted: list[Repository], commits: Mapping[str, str]) -> PinnedArguments:
    by_name = {each.name: commits[str(each)] for each in wanted if each.kind == "model" and str(each) in commits}
    revision = by_name.get(options.model_name_or_path or "", options.model_revision)
    return PinnedArguments(**{**dataclasses.asdict(options), "model_revision": revision}, commits=by_name)


def announce(used: Mapping[str, str], newest: Mapping[str, str], recorded: Mapping[str, str]) -> None:
    """Say what a stored run continues on, unless that is both what it began with and the newest."""
    if text := moved(used, newest):
        console.note(f"{text[0].lower()}{text[1:]}")
    for name in used.keys() - recorded.keys():
        console.note(f"the run has not recorded which commit of the {name} it began with, and keeps to {used[name]}.")


def moved(used: Mapping[str, str], newest: Mapping[str, str]) -> str:
    changed = [name for name in used if newest.get(name, used[name]) != used[name]]
    moves = [f"The {name} has moved to {newest[name][:12]}, and the run keeps to {used[name]}." for name in changed]
    return " ".join([*moves, "For the new commit, start a run under another run_name."]) if moves else ""
