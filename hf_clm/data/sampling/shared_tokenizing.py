"""The ranks tokenize a stream together: rank 0 reads each chunk, one rank tokenizes it, and all get its documents.

Every rank cuts, mixes and shuffles those as a lone process would. So their reading threads ask for the same chunks in
the same order, and the messages match without any more agreement. Nothing that is sent may depend on a rank's timing.
"""

import io
import itertools
import math
import pickle
import threading
import traceback
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from hf_clm.data.store.encoder import EncodedChunk, Encoder, Tag, TaggedChunk
from hf_clm.errors import RunError, UserError, first_line
from hf_clm.system import ranks
from hf_clm.system.link import Link

_READER = 0
_CHUNKS_AHEAD_PER_RANK = 2
_FEWEST_CHUNKS_AHEAD = 2
_MOST_CHUNKS_AHEAD = 128  # Reading and cutting, which are not shared, keep no more ranks busy.
_LONG_CHUNK_BYTES = 16 << 20  # A rank tokenizes these one at a time, since each takes many times its size in memory.
_CANNOT_BE_PICKLED = (pickle.PicklingError, AttributeError, TypeError)


class Stopped(Exception):
    """Training needs no more of the stream."""


@dataclass
class _EndOfScan:
    pass


class _Failure(NamedTuple):
    error: Exception


class _Assignment(NamedTuple):
    rank: int
    result: Future[bytes] | None  # Only that rank has it.


class SharedTokenizing:
    """Every rank must make it, on its training thread. All else but `stop` is for one other thread."""

    def __init__(self, threads: int) -> None:
        self._link = Link("were tokenizing the stream with it")
        (most_threads,) = ranks.largest(threads)  # Nodes may differ in their cores.
        self._chunks_ahead = min(max(most_threads, _CHUNKS_AHEAD_PER_RANK * self._link.size), _MOST_CHUNKS_AHEAD)
        self._turns = itertools.cycle(range(self._link.size))
        self._pool = ThreadPoolExecutor(max_workers=threads, thread_name_prefix="hf-clm-encode")
        self._pool_for_long_chunks = ThreadPoolExecutor(max_workers=1, thread_name_prefix="hf-clm-encode")
        self._stop = threading.Event()

    def encode_all(
        self, encoder: Encoder, chunks: Iterator[TaggedChunk[Tag]], *, share: float
    ) -> Iterator[EncodedChunk[Tag]]:
        """What `encoder.encode_all` gives. Only the reader takes from `chunks`. `share` is their source's."""
        most_ahead = max(_FEWEST_CHUNKS_AHEAD, math.ceil(share * self._chunks_ahead))
        assigned: deque[_Assignment] = deque()
        for taken in itertools.count():
            # A scan may be short, so it earns its lead chunk by chunk.
            while len(assigned) < min(_FEWEST_CHUNKS_AHEAD + taken, most_ahead):
                assigned.append(self._assign_next(encoder, chunks))
            result = self._result_of(assigned.popleft())
            if isinstance(result, _EndOfScan):
                return
            yield result

    def stop(self) -> None:
        """The next result that this rank would send tells all to stop."""
        self._stop.set()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._pool_for_long_chunks.shutdown(wait=False, cancel_futures=True)
        self._link.close()

    def _assign_next(self, encoder: Encoder, chunks: Iterator[TaggedChunk[Tag]]) -> _Assignment:
        rank, here = next(self._turns), self._link.rank
        task: bytes | memoryview | None = None
        if here == _READER:
            task = _next_task(encoder, chunks)
            if rank != _READER:
                self._link.send(task, to=rank)
        elif here == rank:
            task = self._link.receive(sender=_READER)
        if here != rank or task is None:
            return _Assignment(rank, result=None)
        pool = self._pool_for_long_chunks if len(task) > _LONG_CHUNK_BYTES else self._pool
        return _Assignment(rank, pool.submit(_carried_out, task, encoder))

    def _result_of(self, assignment: _Assignment) -> EncodedChunk | _EndOfScan:
        message = b""
        if assignment.result is not None:
            message = _pickled(_Failure(Stopped())) if self._stop.is_set() else assignment.result.result()
        # Unpickling is safe, since only the run's own ranks write to the link.
        result = pickle.loads(self._link.broadcast(message, sender=assignment.rank))
        if isinstance(result, _Failure):
            self._link.wait_for_all()  # A rank that left first would give the others another error.
            raise result.error
        return result


def _next_task(encoder: Encoder, chunks: Iterator[TaggedChunk[Tag]]) -> bytes:
    """The next chunk, as little worked on as will pickle. An error takes its place, and is raised in its turn."""
    try:
        tagged = next(chunks, None)
        if tagged is None:
            return _pickled(_EndOfScan())
        try:
            return _pickled(tagged)
        except _CANNOT_BE_PICKLED:  # A row from Python may hold any object.
            return _pickled(_encoded(tagged, encoder))
    except Exception as error:
        return _pickled_failure(error)


def _carried_out(task: bytes | memoryview, encoder: Encoder) -> bytes:
    try:
        item = pickle.loads(task)
        return _pickled(_encoded(item, encoder)) if isinstance(item, TaggedChunk) else bytes(task)
    except Exception as error:
        return _pickled_failure(error)


def _encoded(tagged: TaggedChunk[Tag], encoder: Encoder) -> EncodedChunk[Tag]:
    documents, tally = encoder.encode(tagged.chunk, tagged.label)
    return EncodedChunk(tagged.tag, documents, tally)


def _pickled_failure(error: Exception) -> bytes:
    """An error of the user's own code keeps its class where it can, and its traceback as a note."""
    if not isinstance(error, UserError | RunError):
        error.add_note(f"On rank {ranks.rank()}:\n{''.join(traceback.format_tb(error.__traceback__))}")
    try:
        message = _pickled(_Failure(error))
        pickle.loads(message)
        return message
    except Exception:  # Pickling runs the code of the error's class.
        cause = f"{type(error).__name__}: {first_line(error)}"
        return _pickled(_Failure(RunError(f"reading the stream failed on rank {ranks.rank()} with {cause}.")))


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> tuple:
        """pyarrow would pickle a slice with all of the table that it was cut from."""
        if not isinstance(value, pa.Table | pa.RecordBatch):
            return NotImplemented
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, value.schema) as writer:
            writer.write(value)
        return _from_arrow_stream, (sink.getvalue(), isinstance(value, pa.Table))


def _from_arrow_stream(content: pa.Buffer, is_table: bool) -> pa.Table | pa.RecordBatch:
    reader = pa.ipc.open_stream(content)
    return reader.read_all() if is_table else reader.read_next_batch()


def _pickled(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file, protocol=pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()
