"""Which of a folder's files, or of a data set's splits, are for training or evaluation.

The words that mark a split are those of `datasets`. We apply them to our own list of files, since its
`get_data_patterns` would also go by files that are not data, such as a plot named train.png.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from datasets.data_files import NON_WORDS_CHARS, SPLIT_KEYWORDS

from hf_clm.errors import UserError
from hf_clm.system.urls import DataPath

# For each of train, validation and test: one of its keywords, standing as a word of its own in a name.
_KEYWORD_PATTERNS = {
    str(split): re.compile(rf"(^|[{NON_WORDS_CHARS}])({'|'.join(keywords)})([{NON_WORDS_CHARS}]|$)")
    for split, keywords in SPLIT_KEYWORDS.items()
}
# A name that starts like train_sft or test_gen.
_SPLIT_WITH_SUFFIX = re.compile(rf"({'|'.join(_KEYWORD_PATTERNS)})_[a-z]{{2,}}(?![a-z])")
# A name like train_sft-00000-of-00003.parquet. Corpora number their shards so too, under names that are no splits.
_SHARD = re.compile(r"(?P<name>\w+(?:\.\w+)*)-\d{5}-of-\d{5}.*")
_NAMES_A_SPLIT = re.compile("train|valid|dev|test|eval")


@dataclass(frozen=True)
class SplitChoice:
    """A user's choice of splits, such as train_sft or train_sft+train_gen, and the setting that holds it."""

    key: str
    value: str | None = None

    @property
    def names(self) -> list[str]:
        if not self.value:
            return []
        return [name.strip() for name in self.value.split("+")]

    def check_present(self, label: str, present: Collection[str]) -> None:
        for name in self.names:
            if name not in present:
                others = f", only {', '.join(present)}" if present else ""
                raise UserError(f"{label} has no {name} split{others}. Change {self.key}.")

    def check_unset(self, label: str) -> None:
        """For data that has no splits to choose from."""
        if self.value:
            raise UserError(
                f"{self.key} chooses from a folder or a data set with splits, and {label} has none. Remove it."
            )

    def leaves_open(self, splits: list[str]) -> bool:
        """Whether there are several splits, and the user has not asked for all of them."""
        return len(splits) > 1 and not set(splits) <= set(self.names)

    def advice(self, label: str, splits: list[str]) -> str:
        return (
            f"{label} holds the splits {', '.join(splits)}. "
            f"Choose one with `--{self.key} {splits[-1]}`, or all with `--{self.key} {'+'.join(splits)}`."
        )


def files_by_split(folder: DataPath, files: list[DataPath]) -> dict[str, list[DataPath]]:
    """The files of train, validation and test. Folder names decide, and file names only where no folder's does."""
    folder_names = {file: _names_below(folder, file)[:-1] for file in files}
    file_names = {file: (file.name,) for file in files}
    return _group_by_keyword(files, folder_names) or _group_by_keyword(files, file_names)


def declared_split(folder: DataPath, file: DataPath) -> str | None:
    """The split that `datasets` has saved the file under."""
    if file.parent != folder and (file.parent.parent / "dataset_dict.json").is_file():
        return file.parent.name
    shard = _SHARD.fullmatch(file.name)
    if shard and _NAMES_A_SPLIT.search(shard["name"]):
        return shard["name"]
    return None


def suggested_split(folder: DataPath, file: DataPath) -> str | None:
    """The split that a name such as train_sft.jsonl or train_sft/ may mean. It may as well be a shard's name."""
    for name in _names_below(folder, file):
        if match := _SPLIT_WITH_SUFFIX.match(name):
            return match.group()
    return None


def chosen_files(folder: DataPath, files: list[DataPath], choice: SplitChoice) -> list[DataPath]:
    """The files that are named after a chosen split, or else marked as that split by one of its keywords."""
    by_keyword = files_by_split(folder, files)
    chosen: set[DataPath] = set()
    for split in choice.names:
        files_of_split = _files_named_after(split, folder, files) or by_keyword.get(split, [])
        if not files_of_split:
            present = _named_splits(folder, files) or list(by_keyword)
            SplitChoice(choice.key, split).check_present(str(folder), present)
        chosen.update(files_of_split)
    return [file for file in files if file in chosen]


def _group_by_keyword(files: list[DataPath], names: Mapping[DataPath, tuple[str, ...]]) -> dict[str, list[DataPath]]:
    groups = {}
    for split, pattern in _KEYWORD_PATTERNS.items():
        marked = [file for file in files if _any_matches(pattern, names[file])]
        if marked:
            groups[split] = marked
    return groups


def _files_named_after(split: str, folder: DataPath, files: list[DataPath]) -> list[DataPath]:
    # A suffix or a shard's number may follow, but no further word: train_sft is not a file of train.
    pattern = re.compile(rf"^{re.escape(split)}([-.]|_?\d|$)")
    return [file for file in files if _any_matches(pattern, _names_below(folder, file))]


def _names_below(folder: DataPath, file: DataPath) -> tuple[str, ...]:
    return file.parts[len(folder.parts) :]


def _any_matches(pattern: re.Pattern[str], names: tuple[str, ...]) -> bool:
    return any(pattern.search(name) for name in names)


def _named_splits(folder: DataPath, files: list[DataPath]) -> list[str]:
    names = {declared_split(folder, file) or suggested_split(folder, file) for file in files}
    return sorted(name for name in names if name)
