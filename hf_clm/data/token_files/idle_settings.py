"""Settings that contradict token files, or that do nothing for them."""

from collections.abc import Sequence

from hf_clm.config.arguments import DataArguments
from hf_clm.data.reading.sources import Sources
from hf_clm.data.token_files.source import TokenFiles
from hf_clm.errors import UserError
from hf_clm.system import console

_KEYS_FOR_ROWS = ("text_column", "columns", "prompt_format", "skip_bad_rows")


def review(options: DataArguments, sources: Sources, evaluate: bool) -> None:
    all_sources = sources.train + sources.evaluation
    of_tokens = [source for source in all_sources if isinstance(source, TokenFiles)]
    for source in of_tokens:
        if source.entry.columns is not None:
            raise UserError(f"{source.label} holds token files, which have no columns. Remove its columns.")
        if source.entry.token_dtype:
            _check_dtype(source.entry.token_dtype, [source], is_strict=True)
    if options.token_dtype:
        # A model is scored with its run's settings, and evaluation data that is not read may be what needs this one.
        is_strict = bool(sources.train) and evaluate
        _check_dtype(options.token_dtype, [each for each in of_tokens if not each.entry.token_dtype], is_strict)
    if of_tokens and len(of_tokens) == len(all_sources):
        for key in _KEYS_FOR_ROWS:
            if getattr(options, key):
                console.note(f"{key} has no effect: token files have no rows to parse.")


def _check_dtype(token_dtype: str, sources: Sequence[TokenFiles], is_strict: bool) -> None:
    """Where some file needs the setting, it is meant for that one."""
    files = [file for source in sources for file in source.token_files]
    if any(not file.states_dtype for file in files):
        return
    for file in files:
        if is_strict and file.dtype.name != token_dtype:
            raise UserError(
                f"token_dtype is {token_dtype}, but {file.path} states that its ids are {file.dtype.name}. "
                "Remove token_dtype."
            )
    console.note("token_dtype has no effect: no token file needs it.")
