"""The ledger in words, for the console."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from hf_clm.data.ledger.schema import Ledger, SourceEntry, SplitEntry
from hf_clm.system.console import plural

_FILES_NAMED = 3


def describe(split: SplitEntry) -> str:
    lines = []
    for source in split["sources"]:
        lines.append(_headline(source))
        lines += [f"  {detail}" for detail in _details(source)]
    left_over = split.get("left_over_samples_per_epoch")
    if left_over:
        samples = left_over + split["samples_per_epoch"]
        lines.append(f"each epoch leaves over {left_over:,} of {samples:,} samples, to keep global batches whole")
    return "\n".join(lines)


def describe_skipped(rows_by_reason: Mapping[str, int]) -> str:
    return ", ".join(f"{rows:,} {reason.replace('_', ' ')}" for reason, rows in rows_by_reason.items())


def warnings(ledger: Ledger) -> Iterator[str]:
    for source in ledger["eval"]["sources"]:
        shared = source.get("also_in_train")
        if shared:
            documents = plural(source["documents"], "evaluation document")
            yield (
                f"{shared:,} of the {documents} ({source['path']}) also occur in the training data, "
                "so the evaluation loss will look better than it is."
            )
    for split in (ledger["train"], ledger["eval"]):
        bad_rows = split["skipped_by_reason"].get("bad_row")
        if bad_rows:
            yield f"skipped {plural(bad_rows, 'bad row')}. The first: {split['first_bad_rows'][0]}"


def _headline(source: SourceEntry) -> str:
    title = source["path"]
    if source["name"] and source["name"] != source["path"]:
        title = f"{source['name']}: {title}"
    amount = "streamed"
    if "samples" in source:
        amount = f"{source['tokens']:,} tokens in {plural(source['documents'], 'document')}"
    packing = f"packed into blocks of {source['block_size']:,}" if source["packed"] else "one sample to a row"
    return f"{title}: {amount} of {source['column']}, {packing}"


def _details(source: SourceEntry) -> Iterator[str]:
    if "share" in source:
        yield f"{source['share']:.1%} of the tokens; read {source['repeats']:.2f} times an epoch"
    if source["skipped"]:
        yield f"{plural(source['skipped'], 'row')} skipped: {describe_skipped(source['skipped_by_reason'])}"
    if "tokens_past_max_samples" in source:
        yield f"{source['tokens_past_max_samples']:,} tokens lie past the first {source['samples']:,} samples"
    paths_by_reason = defaultdict(list)
    for path, reason in source["left_out"].items():
        paths_by_reason[reason].append(path)
    for reason, paths in paths_by_reason.items():
        named = ", ".join(paths[:_FILES_NAMED])
        if len(paths) > _FILES_NAMED:
            named += f" and {len(paths) - _FILES_NAMED} more"
        yield f"left out, {reason}: {named}"
