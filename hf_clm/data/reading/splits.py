"""Which of a folder's files, or of a data set's splits, are for training or evaluation."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from hf_clm.errors import UserError

_SHARD = re.compile(r"(\w+(?:\.\w+)*)-\d{5}-of-\d{5}.*")  # how `datasets` and the hub name a split's files
_NAME = re.compile(r"(train|validation|test)_[a-z]{2,}(?![a-z])")


@dataclass(frozen=True)
class Choice:
    """A user's choice of splits, such as train_sft or train_sft+train_gen."""

    key: str
    value: str | None = None

    @property
    def names(self) -> list[str]:
        return [name.strip() for name in self.value.split("+")] if self.value else []

    def check(self, label: str, present: Collection[str]) -> None:
        for name in self.names:
            if name not in present:
                others = f", only {', '.join(present)}" if present else ""
                raise UserError(f"{label} has no {name} split{others}. Change {self.key}.")

    def advice(self, label: str, splits: list[str]) -> str:
        return (
            f"{label} holds the splits {', '.join(splits)}. "
            f"Choose one with `--{self.key} {splits[-1]}`, or all with `--{self.key} {'+'.join(splits)}`."
        )


def declared(folder: Path, file: Path) -> str | None:
    """The split that `datasets` has saved the file under."""
    if (file.parent.parent / "dataset_dict.json").is_file() and file.parent != folder:
        return file.parent.name
    shard = _SHARD.fullmatch(file.name)
    return shard[1] if shard and re.search("train|valid|dev|test|eval", shard[1]) else None


def suggested(folder: Path, file: Path) -> str | None:
    """The split that a name such as train_sft.jsonl or train_sft/ may mean. It may as well be a shard's name."""
    return next((found[0] for name in file.relative_to(folder).parts if (found := _NAME.match(name))), None)


def chosen_files(folder: Path, files: list[Path], choice: Choice, inferred: dict[str, list[Path]]) -> list[Path]:
    """`inferred` has the files of train, validation and test, whose names have many spellings."""
    found: set[Path] = set()
    for name in choice.names:
        mark = re.compile(rf"{re.escape(name)}([-.]|_?\d|$)")
        own = [file for file in files if any(map(mark.match, file.relative_to(folder).parts))]
        if not (own := own or inferred.get(name, [])):
            present = {declared(folder, file) or suggested(folder, file) for file in files}
            Choice(choice.key, name).check(str(folder), sorted(filter(None, present)) or list(inferred))
        found.update(own)
    return [file for file in files if file in found]
