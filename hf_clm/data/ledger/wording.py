"""The ledger in words, for the console."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from hf_clm.config.arguments import NO_LENGTH_LIMIT
from hf_clm.data.ledger.schema import Ledger, SourceEntry, SplitEntry
from hf_clm.data.reading.rows import MESSAGES
from hf_clm.data.sampling.packing import DROP, SPLIT
from hf_clm.data.sampling.survey import Cuts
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


def split_chat_warnings(ledger: Ledger) -> Iterator[str]:
    """For a user who has not chosen too_long."""
    for source in ledger["train"]["sources"] + ledger["eval"]["sources"]:
        if source["column"] != MESSAGES or source["too_long"] != SPLIT:
            continue
        if source["packed"] and not source.get("whole"):
            damage = _damage_of_joining(source)
            fix = "Set packing: whole to keep them whole"
        else:
            damage = _damage_of_splitting(source)
            fix = "Raise block_size, or set too_long to truncate or drop"
        if damage:
            yield f"{source['path']}: {damage}. {fix}. With too_long: split, it stays so without this warning."


def _damage_of_joining(source: SourceEntry) -> str | None:
    if "first_samples" in source:
        return "packing: true cuts chats wherever a block ends, so blocks may begin mid-turn"
    if not source["rows_across_blocks"]:
        return None
    return (
        f"packing: true cuts {source['rows_across_blocks']:,} of {plural(source['documents'], 'chat')}. Of the "
        f"blocks, {source['blocks_begun_mid_row']:,} may begin mid-turn, and {_without_target(source)}"
    )


def _damage_of_splitting(source: SourceEntry) -> str | None:
    cuts = _cuts_of(source)
    if not cuts.get("rows_cut"):
        return None
    return (
        f"block_size {source['block_size']:,} cuts {_rows_cut(source, 'chat')} into {_pieces(cuts)}. Of those, "
        f"{cuts['later_pieces']:,} lack the chat's start and may begin mid-turn, and {_without_target(source)}"
    )


def _without_target(source: SourceEntry) -> str:
    return f"{_about(source)}{_cuts_of(source).get('samples_without_target', 0):,} have no target"


def _pieces(cuts: Cuts) -> str:
    return plural(cuts["rows_cut"] + cuts["later_pieces"], "piece")


def _headline(source: SourceEntry) -> str:
    title = source["path"]
    if source["name"] and source["name"] != source["path"]:
        title = f"{source['name']}: {title}"
    amount = "streamed"
    if "samples" in source:
        amount = f"{source['tokens']:,} tokens in {plural(source['documents'], 'document')}"
    return f"{title}: {amount} of {source['column']}, {_packing(source)}"


def _packing(source: SourceEntry) -> str:
    if not source["packed"]:
        return "one sample to a row"
    if not source.get("whole"):
        return f"packed into blocks of {source['block_size']:,}"
    fill = f"about {source['first_samples']['fill']:.1%}" if "first_samples" in source else f"{source['fill']:.1%}"
    return f"packed whole into blocks of {source['block_size']:,}, {fill} full"


def _targets(source: SourceEntry) -> str:
    if first := source.get("first_samples"):
        share = f"about {first['target_share']:.1%}"
        how_known = f" (an estimate from the first {plural(first['samples'], 'sample')})"
    else:
        share = f"{_about(source)}{source['target_share']:.1%}"
        how_known = " (an estimate from a part of the data)" if source.get("estimated") else ""
    which = f": {source['trained_on']}" if "trained_on" in source else ""
    return f"{share} of the tokens are targets{which}{how_known}"


def _long_rows(source: SourceEntry) -> Iterator[str]:
    cuts = _cuts_of(source)
    about = _about(source)
    if cuts.get("rows_cut"):
        rows = _rows_cut(source, "row")
        size = f"{source['block_size']:,}"
        tokens = plural(cuts.get("tokens_lost", 0), "token")
        lost = f"{tokens} lost, {about}{cuts.get('targets_lost', 0):,} of them targets"
        if source["too_long"] == SPLIT:
            yield f"{rows} split into {_pieces(cuts)} of up to {size} tokens"
        elif source["too_long"] == DROP:
            yield f"{rows} dropped as longer than {size}: {lost}"
        else:
            yield f"{rows} truncated to {size}: {lost}"
    elif source["too_long"] != SPLIT and source["block_size"] < NO_LENGTH_LIMIT:
        rows = "none of the first rows" if "first_samples" in source else "no row"
        yield f"{rows} is longer than {source['block_size']:,} (too_long: {source['too_long']})"
    if cuts.get("samples_without_target"):
        among = " among them" if "first_samples" in source else ""
        yield f"{about}{plural(cuts['samples_without_target'], 'sample')}{among} skipped for having no target"


def _cuts_of(source: SourceEntry) -> Cuts:
    return source.get("first_samples") or source


def _rows_cut(source: SourceEntry, noun: str) -> str:
    if first := source.get("first_samples"):
        return f"{first['rows_cut']:,} of the first {plural(first['rows'], noun)}"
    return f"{source['rows_cut']:,} of {plural(source['documents'], noun)}"


def _about(source: SourceEntry) -> str:
    return "about " if source.get("estimated") else ""


def _details(source: SourceEntry) -> Iterator[str]:
    yield from source.get("notes", [])
    yield _targets(source)
    yield from _long_rows(source)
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
