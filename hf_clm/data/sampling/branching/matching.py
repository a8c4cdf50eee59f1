"""Which of a branch's sources its trunks have read. A source is known by its content, wherever it lies."""

from dataclasses import dataclass

from hf_clm.data.sampling.branching.schema import SourceRecord


@dataclass(frozen=True)
class Match:
    earlier: list[SourceRecord | None]  # For each of the branch's sources.
    resting: list[SourceRecord]  # The trunks' other sources.


def match(own: list[SourceRecord], trunks: list[SourceRecord]) -> Match:
    earlier: list[SourceRecord | None] = [None] * len(own)
    resting = list(trunks)
    # Two sources may have one content, so those that have kept their name too go first.
    for needs_name in (True, False):
        for number, source in enumerate(own):
            alike = [other for other in resting if other["content"] == source["content"]]
            if needs_name:
                alike = [other for other in alike if other["name"] == source["name"]]
            if alike and earlier[number] is None:
                earlier[number] = alike[0]
                resting.remove(alike[0])
    return Match(earlier, resting)


def notes(own: list[SourceRecord], matched: Match, *, is_streamed: bool) -> tuple[str, ...]:
    """How each source goes on, for the plan."""
    lines = []
    for source, earlier in zip(own, matched.earlier, strict=True):
        namesakes = [other for other in matched.resting if _is_namesake(source, other)]
        if earlier is None and not namesakes:
            how = "is new, and begins"
        elif earlier is None and ("scanned" in namesakes[0]) == is_streamed:
            how = "begins again, since only one of the two runs streams it"
        elif earlier is None:
            how = "begins again, since it has other documents or tokens than in the trunk"
        elif earlier["packing"] != source["packing"]:
            how = "is cut into other samples, and goes on with those that the trunk has not seen"
        else:
            how = "goes on with the samples that the trunk has not seen"
        lines.append(f"{source['name'] or source['path']} {how}")
    return tuple(lines)


def _is_namesake(one: SourceRecord, other: SourceRecord) -> bool:
    return one["path"] == other["path"] or (one["name"] != "" and one["name"] == other["name"])
