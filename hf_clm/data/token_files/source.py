"""Token files as a source of a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hf_clm.config import sources as path_settings
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.sampling.packing import Packing
from hf_clm.data.store.arrays import Arrays
from hf_clm.data.store.row_places import RowPlaces
from hf_clm.data.store.tally import Tally
from hf_clm.data.token_files import llm_c
from hf_clm.data.token_files.documents import Index, Marker
from hf_clm.data.token_files.reader import Reader, version_of
from hf_clm.data.token_files.survey import Survey, survey
from hf_clm.data.token_files.token_file import TokenFile
from hf_clm.data.tokenized import Loading, TokenizedSource
from hf_clm.errors import UserError
from hf_clm.model.tokenizer import end_of_text
from hf_clm.system import console, disk
from hf_clm.system.console import plural

_TOKENS_SEARCHED_FOR_MARKER = 1 << 20


@dataclass(kw_only=True)
class TokenFiles(TokenizedSource):
    token_files: list[TokenFile]
    entry: path_settings.Source
    _survey: Survey | None = None

    @property
    def is_packed_by_default(self) -> bool:
        return True

    @property
    def file_count(self) -> int:
        return len(self.token_files)

    @property
    def tokens(self) -> int:
        return sum(file.tokens for file in self.token_files)

    def files(self) -> list[Path]:
        return [path for file in self.token_files for path in file.paths() if isinstance(path, Path)]

    def check(self, loading: Loading) -> None:
        if not self.tokens:
            raise UserError(f"{self.label}: the data set is empty: it has no tokens. Check the files.")
        self._surveyed(loading)

    def load(self, loading: Loading, packing: Packing) -> tuple[Corpus, Tally]:
        found = self._surveyed(loading)
        reader = Reader(self.token_files, loading.vocab_size)
        needs_documents = _goes_by_documents(packing) or loading.holds_out
        flat_files = [file for file in self.token_files if file.documents is None and file.tokens]
        marker = None
        if flat_files and (needs_documents or found["is_whole"]):
            marker = _marker(flat_files[0], loading, is_needed=_goes_by_documents(packing))

        versions = [] if found["is_whole"] else [version_of(path) for file in self.token_files for path in file.paths()]
        arrays = Arrays(loading.cache, disk.digest_of([found["digest"], versions]), used_for=self.label)
        index = Index(
            reader,
            marker=marker,
            arrays=arrays,
            files_digest=found["digest"],
            wants_bounds=needs_documents or marker is not None,
            quiet=loading.quiet,
        )
        tally = Tally(documents=index.documents, tokens=index.tokens)
        if index.empty_documents:
            tally.skipped["empty"] = index.empty_documents
        self.notes = [_describe_formats(self.token_files)]
        if flat_files:
            self.notes.append(self._note_on_documents(index, packing))
        return Corpus(reader, index, RowPlaces([index]), arrays.child(index.digest)), tally

    def describe(self, corpus: Corpus) -> str | None:
        """Without the documents, so that it is the same whether or not they have been looked for."""
        assert self._survey is not None
        if corpus.tokens < self.tokens:
            return None
        return f"{self.tokens} tokens in token files, digest {self._survey['digest']}"

    def digest_of_documents(self, corpus: Corpus, packing: Packing) -> str | None:
        return corpus.digest() if _goes_by_documents(packing) else None

    def trained_on(self) -> str | None:
        return "the tokens that .ds.loss marks" if any(file.mask for file in self.token_files) else None

    def _surveyed(self, loading: Loading) -> Survey:
        if self._survey is None:
            self._survey = survey(
                self.token_files, vocab_size=loading.vocab_size, cache=loading.cache, label=self.label
            )
            for warning in self._survey["warnings"]:
                console.warn(warning)
        return self._survey

    def _note_on_documents(self, index: Index, packing: Packing) -> str:
        if index.marker is None:
            return "documents are not looked for, so each flat file counts as one"
        marker = f"the {'start' if index.marker.is_start_token else 'end-of-text'} id {index.marker.token_id}"
        if index.documents > self.file_count:
            return f"{marker} marks the documents"
        if _goes_by_documents(packing):
            console.warn(
                f"{self.label}: {marker} divides no file, so each is one document. If another id marks them, "
                "set eos_token, or without a tokenizer config_overrides: {eos_token_id: N}."
            )
        return f"{marker} divides no file, so each is one document"


def _goes_by_documents(packing: Packing) -> bool:
    """Whether the samples depend on where documents begin."""
    return not packing.packed or packing.isolates or not packing.keeps_tokens_in_place


def _marker(file: TokenFile, loading: Loading, is_needed: bool) -> Marker | None:
    """The end-of-text id, or the start id for files that have only that, as llm.c's for Llama 3 do."""
    start_id = getattr(loading.tokenizer, "bos_token_id", None)
    if start_id is None:
        start_id = getattr(loading.config.get_text_config(), "bos_token_id", None)
    try:
        end_id = end_of_text(loading.tokenizer, loading.config)
    except UserError:
        if is_needed:
            raise
        return None
    if start_id is None or start_id == end_id:
        return Marker(end_id)
    if file.format == llm_c.LLAMA_3_FORMAT or file.read_few(0, 1).item() == start_id:
        ids = file.read_few(0, min(file.tokens, _TOKENS_SEARCHED_FOR_MARKER))
        if start_id in ids and end_id not in ids:
            return Marker(start_id, is_start_token=True)
    return Marker(end_id)


def _describe_formats(files: Sequence[TokenFile]) -> str:
    kinds = dict.fromkeys(f"{file.format}, {file.dtype.name}" for file in files if file.tokens)
    return f"{plural(len(files), 'token file')} ({'; '.join(kinds)}), read in place with nothing added"
