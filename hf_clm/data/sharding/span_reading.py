"""The chunks of a span of any input. formats/spans.py explains the words."""

from collections.abc import Iterator

from hf_clm.data.reading.formats import columnar, delimited, json_lines, plain_text
from hf_clm.data.reading.formats.spans import PlacedChunk, Span, chunks_within
from hf_clm.data.reading.inputs import FileInput, Input
from hf_clm.data.reading.rows import Reading
from hf_clm.data.sharding.measuring import row_groups

_SPAN_READERS = {"json": json_lines.read_span, "text": plain_text.read_span, "csv": delimited.read_span}


def read_span(item: Input, reading: Reading, span: Span) -> Iterator[PlacedChunk]:
    if list(span.cuts) == [0] and span.end is None:
        return (PlacedChunk(chunk, position=0, covers=range(0)) for chunk in item.chunks(reading, None))
    if isinstance(item, FileInput) and item.format in _SPAN_READERS:
        return _SPAN_READERS[item.format](item.path, reading, span)
    first_row = _row_to_read_from(item, span.start)
    return chunks_within(span, item.chunks(reading, first_row), position_of=int, first_position=first_row)


def _row_to_read_from(table: Input, row: int) -> int:
    """The nearest row up to this one from which a table gives the same chunks as from its start."""
    if not isinstance(table, FileInput):
        return row - row % columnar.BATCH_ROWS
    group_start = 0
    if table.format == "parquet":
        for group in row_groups(table):
            if group_start + group.num_rows > row:
                break
            group_start += group.num_rows
    return group_start
