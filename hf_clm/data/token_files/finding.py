"""Whether the paths of train_file or validation_file lead to token files, and to which."""

import glob
import re
from collections.abc import Sequence

from hf_clm.data.reading import files
from hf_clm.data.reading.formats import format_by_name
from hf_clm.data.reading.inputs import FileInput
from hf_clm.data.reading.rows import IDS, Reading
from hf_clm.data.reading.settling import Candidates
from hf_clm.data.reading.wanted import Wanted
from hf_clm.data.token_files import megatron, mixed_folders
from hf_clm.data.token_files.formats import Candidate, data_file_of, head_of
from hf_clm.data.token_files.source import TokenFiles
from hf_clm.data.token_files.token_file import TokenFile, map_over_files
from hf_clm.errors import UserError
from hf_clm.system import console
from hf_clm.system.urls import DataPath, data_path, matches

# Megatron keeps the order of its samples beside the data, in arrays that would pass for ids.
_MEGATRONS_CACHE = re.compile(
    r"[0-9a-f]{32}[-_](\w+-)*((document|sample|shuffle|dataset|dataset_sample)_index\.npy|description\.txt)"
    r"|.*_indexmap_.*\.npy|[0-9a-f]{32}(_(doc|sample|shuffle)_idx\.npy|\.dsc)"
)
_NOT_IDS = re.compile(r"(?<![a-z])(masks?|labels?|lengths|offsets|position_ids|token_type_ids)(?![a-z])", re.IGNORECASE)


def find(wanted: Wanted) -> list[TokenFiles]:
    search = _Search(wanted)
    selection = wanted.select([_without_prefix(path) for path in wanted.entry.paths], pick=search.pick)
    chosen = search.token_files_among(selection)
    if not chosen:
        selection.doubt = search.doubt
        if search.left_among_rows and not search.doubt:
            left_out = search.left_among_rows[0]
            console.note(
                f"{left_out} is left out, since other files beside it are read as rows. If it holds the tokens to "
                f"train on, give '{mixed_folders.pattern_for(left_out)}'."
            )
        if wanted.entry.token_dtype and not search.doubt:
            console.note(f"token_dtype has no effect for {wanted.label}, which is read as rows.")
        return []
    for path in search.companions:
        selection.left_out.pop(str(path), None)
    opened = map_over_files(lambda path: search.candidates[path].open(search.token_dtype), chosen, paths=chosen)
    _refuse_other_arrays(opened, wanted)
    source = TokenFiles(
        name=wanted.entry.name,
        label=wanted.label,
        inputs=[],
        reading=Reading(kind=IDS),
        weight=wanted.entry.weight,
        left_out=selection.left_out,
        token_files=opened,
        entry=wanted.entry,
    )
    return [source]


class _Search:
    def __init__(self, wanted: Wanted) -> None:
        self.wanted = wanted
        self.token_dtype = wanted.entry.token_dtype or wanted.options.token_dtype
        self.given_suffixes = {data_path(path).suffix for path in wanted.entry.paths}
        self.candidates: dict[DataPath, Candidate] = {}
        self.companions: list[DataPath] = []  # The indexes and the like in folders of token files.
        self.left_among_rows: list[DataPath] = []
        self.doubt: str | None = None  # Set if those seem to be the data.

    def pick(self, all_files: list[DataPath]) -> list[DataPath]:
        """A folder's data files. If it has rows, they are those, whatever lies beside them."""
        own_files = _without_megatrons_cache(all_files)
        named = [path for path in own_files if data_file_of(path) == path]
        if not named:
            return self._without_data_files(all_files, own_files)
        others = [path for path in own_files if data_file_of(path) is None]
        if self._has_rows(named, others):
            of_rows = files.files_of_rows(all_files)
            left_out = sorted(set(named) - set(of_rows))
            self.left_among_rows += left_out
            self.doubt = self.doubt or mixed_folders.doubt(left_out, of_rows, self.token_dtype)
            return of_rows
        companions = [path for path in own_files if data_file_of(path) not in (None, path)]
        self.companions += companions
        # An index without its data is picked too, so that the loss is reported.
        present = set(named)
        return sorted(named + [path for path in companions if data_file_of(path) not in present and _is_index(path)])

    def token_files_among(self, selection: files.Selection) -> list[DataPath]:
        """The files of ids, each pair once. It is empty if the selection is of rows."""
        if not any(data_file_of(path) or self._may_be_bare_ids(path, selection) for path in selection.files):
            return []
        own_files = _without_megatrons_cache(selection.files)
        paths = _each_pair_once(own_files)
        self._examine([path for path in paths if data_file_of(path) == path or self._may_be_bare_ids(path, selection)])
        of_rows = [path for path in paths if path not in self.candidates or self._holds_rows(path)]
        if len(of_rows) == len(paths):
            return []
        chosen = set(paths) - set(of_rows)
        if not any(self.candidates[path].data.size for path in chosen) and of_rows:
            return []
        if of_rows:
            raise UserError(
                f"{self.wanted.label} stands for token files, such as {min(chosen, key=str)}, and for other files, "
                f"such as {of_rows[0]}. Name only one kind, as with a narrower glob. To train on both, give each an "
                'entry {"path": …} of train_file.'
            )
        selection.leave_out_others(selection.files, kept=own_files, reason="Megatron's cache")
        return paths

    def _may_be_bare_ids(self, path: DataPath, selection: files.Selection) -> bool:
        """With token_dtype, any suffix will do that the user has written. Any text would pass for ids of one byte."""
        if self.token_dtype in (None, "uint8") or path in selection.found_in_folders:
            return False
        return path.suffix in self.given_suffixes and data_file_of(path) is None and not format_by_name(path)

    def _without_data_files(self, all_files: list[DataPath], own_files: list[DataPath]) -> list[DataPath]:
        if not own_files:
            return []
        return files.files_of_rows(all_files) or [path for path in own_files if _is_index(path)]

    def _has_rows(self, named: list[DataPath], others: list[DataPath]) -> bool:
        """`named` are the folder's files with a token file's suffix."""
        if any(format_by_name(path) for path in others):
            return not self._is_only_metadata(others, beside=named)
        # Text of any name is data, as in a folder of code. nanoGPT's script lies beside its files, though.
        if self.token_dtype is None and files.files_of_rows(others):
            return True
        self._examine(named)
        return any(self._holds_rows(path) for path in named)

    def _is_only_metadata(self, others: list[DataPath], beside: list[DataPath]) -> bool:
        """Whether the folder's JSON and tables have nothing to train on, and the files beside them surely have."""
        try:
            self._examine(beside[:1])
        except UserError:  # A file that cannot be read is no reason to refuse the rows.
            return False
        if not self.token_dtype and not self.candidates[beside[0]].is_surely_tokens:
            return False
        if self.wanted.reading.text_column or self.wanted.reading.shape_rules():
            return False
        try:
            Candidates([FileInput(path) for path in files.files_of_rows(others)]).first_rows(self.wanted.reading)
        except UserError:
            return True
        return False

    def _holds_rows(self, path: DataPath) -> bool:
        candidate = self.candidates[path]
        return candidate.data.size > 0 and candidate.holds_rows(self.token_dtype)

    def _examine(self, paths: Sequence[DataPath]) -> None:
        new = [path for path in paths if path not in self.candidates]
        self.candidates.update(zip(new, map_over_files(Candidate.at, new, paths=new), strict=True))


def _refuse_other_arrays(found: list[TokenFile], wanted: Wanted) -> None:
    """Masks and the like are integers too, and only their names tell them from the ids that they lie beside."""
    others = [file.path for file in found if not file.index and _NOT_IDS.search(file.path.stem)]
    named = {data_path(path) for path in wanted.entry.paths}
    unasked = [path for path in others if path not in named]
    if unasked and len(others) < len(found):
        raise UserError(
            f"{wanted.label} stands for {unasked[0]} too, which by its name holds no ids, and would be trained on as "
            "if it did. Name only the files of ids, as with a narrower glob; every one of their ids is then a target."
        )


def _without_prefix(text: str) -> str:
    """Megatron's pair may be named without its suffixes. Megatron also makes a folder of that name, for its cache."""
    path = data_path(text)
    if not path.name or path.is_file():
        return text
    index, data = (path.with_name(path.name + suffix) for suffix in (".idx", ".bin"))
    if path.is_dir():
        return f"{text.rstrip('/')}.idx" if _is_megatrons_cache(path) and index.is_file() else text
    if index.is_file():
        return f"{text}.idx"
    if data.is_file():
        raise UserError(f"{text} names a pair of Megatron's, but {index} is missing. Add it, or name {data} itself.")
    may_match_prefixes = glob.has_magic(text) and not text.endswith("*") and not format_by_name(path)
    if may_match_prefixes and matches(index) and all(map(_is_megatrons_cache, matches(path))):
        return f"{text}.idx"
    return text


def _is_megatrons_cache(folder: DataPath) -> bool:
    return (folder / "cache").is_dir() and len(list(folder.iterdir())) == 1


def _without_megatrons_cache(paths: list[DataPath]) -> list[DataPath]:
    return [path for path in paths if not _MEGATRONS_CACHE.fullmatch(path.name)]


def _each_pair_once(paths: list[DataPath]) -> list[DataPath]:
    """Each index gives way to its file of ids."""
    listed = set(paths)
    result = []
    for path in paths:
        data = data_file_of(path)
        if data is None or data == path:
            result.append(path)
        elif data in listed:
            continue
        elif _is_index(path):
            if not data.is_file():
                raise UserError(f"{path} is the index of {data}, which is missing. Put the two side by side.")
            listed.add(data)
            result.append(data)
        elif path.suffix == ".idx":  # It is some other file of that name.
            result.append(path)
    return result


def _is_index(path: DataPath) -> bool:
    if path.suffix != ".idx":
        return path.name.endswith(".ds.index")
    return path.with_suffix(".bin").is_file() or head_of(path).content.startswith(megatron.MAGIC)
