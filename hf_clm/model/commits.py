"""Pinning what comes from the hub to a commit, so that every file, rank and start of a run sees the same."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from huggingface_hub import HfApi

from hf_clm.config.arguments import DataArguments, ModelArguments
from hf_clm.config.sources import urls_in
from hf_clm.system import console
from hf_clm.system.remote.addresses import hub_place

_SHORT_COMMIT = 12  # characters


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
    """Model arguments that load each repository at one commit."""

    commits: dict[str, str] = field(default_factory=dict)  # by the repository's name

    def revision_of(self, name: str | None) -> str | None:
        return self.commits.get(name or "") or super().revision_of(name)


def repositories(model: ModelArguments, data: DataArguments) -> list[Repository]:
    """All that the settings name on the hub. A name that exists on this machine is a path."""
    model_names = dict.fromkeys([model.model_name_or_path, model.config_name, model.tokenizer_name])
    model_names |= dict.fromkeys([model.adapter_name_or_path, model.chat_template_path])
    named = [Repository("model", name, model.revision_of(name)) for name in model_names if name]
    if data.dataset_name:
        named.append(Repository("dataset", data.dataset_name.removeprefix("hf://datasets/"), data.dataset_revision))
    on_the_hub = [repository for repository in named if not os.path.exists(os.path.expanduser(repository.name))]
    places = [place for url in urls_in(data.train_file) if (place := hub_place(url))]
    on_the_hub += [Repository(place.kind, place.name, place.revision) for place in places]
    return list(dict.fromkeys(on_the_hub))


def resolve(on_the_hub: list[Repository], options: ModelArguments) -> dict[str, str]:
    """Each repository's commit as it is now, or without a connection as the cache last saw it."""
    commits = {}
    for repository in on_the_hub:
        try:
            revision = HfApi(token=options.token).resolve_revision(
                repository.name, repo_type=repository.kind, revision=repository.revision, cache_dir=options.cache_dir
            )
        except Exception:  # the hub's client raises errors of many classes, and loading will name the cause better
            continue
        commits[str(repository)] = revision.resolved
    return commits


def pinned(options: ModelArguments, on_the_hub: list[Repository], commits: Mapping[str, str]) -> PinnedArguments:
    commit_by_name: dict[str, str] = {}
    for repository in on_the_hub:
        if repository.kind == "model" and str(repository) in commits:
            # Data in a model's repository comes after the model, and may have another revision.
            commit_by_name.setdefault(repository.name, commits[str(repository)])
    fields = dataclasses.asdict(options)
    if options.model_name_or_path in commit_by_name:
        fields["model_revision"] = commit_by_name[options.model_name_or_path]
    return PinnedArguments(**fields, commits=commit_by_name)


def announce(used: Mapping[str, str], newest: Mapping[str, str], recorded: Mapping[str, str]) -> None:
    """Say what a stored run continues on, unless that is both what it began with and the newest."""
    if text := describe_moves(used, newest):
        console.note(text[0].lower() + text[1:])  # a note begins in lower case
    for name in used.keys() - recorded.keys():
        console.note(f"the run has not recorded which commit of the {name} it began with, and keeps to {used[name]}.")


def describe_moves(used: Mapping[str, str], newest: Mapping[str, str]) -> str:
    """Sentences about the repositories that have a newer commit than the run uses. Empty if none has."""
    sentences = []
    for name, commit in used.items():
        if name in newest and newest[name] != commit:
            sentences.append(f"The {name} has moved to {newest[name][:_SHORT_COMMIT]}, and the run keeps to {commit}.")
    if sentences:
        sentences.append("For the new commit, start a run under another run_name.")
    return " ".join(sentences)
