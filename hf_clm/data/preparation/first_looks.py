"""What a start learns from the first rows of each streamed source. One rank of each node looks, and not all of them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from hf_clm.data.collator import labels_in_loss
from hf_clm.data.ledger import Account
from hf_clm.data.ledger.schema import FirstSamples
from hf_clm.data.preparation.identity import describe_streamed
from hf_clm.data.preparation.source_tokens import SourceTokens
from hf_clm.data.reading.discovery import Source
from hf_clm.data.reading.inputs import DatasetInput
from hf_clm.data.reading.objects import ObjectInput
from hf_clm.data.reading.rows import IGNORED
from hf_clm.data.sampling.packing import Sample
from hf_clm.data.sampling.source_label import SourceLabel
from hf_clm.data.sampling.streamed_source import StreamedSource
from hf_clm.data.sampling.survey import Cuts
from hf_clm.system import ranks

_SAMPLES_MEASURED = 256


class Look(NamedTuple):
    samples: int
    tokens: int
    figures: FirstSamples | None  # For the ledger.
    lacks_targets: bool  # The source was read through, and has nothing to predict.
    cuts: Cuts


@dataclass
class FirstLooks:
    """It serves one preparation of the sources."""

    _contents: dict[int, str] = field(default_factory=dict)  # By the source's number.
    _looks: dict[SourceLabel, Look] = field(default_factory=dict)

    def contents_of(self, sources: list[Source], tokens: SourceTokens) -> list[str]:
        """Their descriptions in the run's identity."""
        for number, source in enumerate(sources):
            # Each rank has made its own object, and only its own description can show that theirs differ.
            has_objects = any(isinstance(item, ObjectInput | DatasetInput) for item in source.inputs)
            if has_objects or number not in self._contents:
                self._contents[number] = describe_streamed(source, tokens)
        return [self._contents[number] for number in range(len(sources))]

    def at(self, source: StreamedSource, account: Account) -> Look:
        """It enters the account too. This reads the first rows, so bad data is met before the model loads."""
        if source.label not in self._looks:
            self._looks[source.label] = _look_at(source, account)
        look = self._looks[source.label]
        account.first_samples = look.figures
        return look

    def share(self) -> None:
        """Give all ranks what the main rank has seen. Every rank must call this."""
        self._contents, self._looks = ranks.run_and_share(lambda: (self._contents, self._looks), here=ranks.is_main())


def _look_at(source: StreamedSource, account: Account) -> Look:
    samples, positions = zip(*source.first_samples(_SAMPLES_MEASURED), strict=True)
    account.record_first_samples(samples, positions[-1])
    is_read_through = positions[-1]["round"] > 0
    return Look(
        samples=len(samples),
        tokens=sum(len(sample["input_ids"]) for sample in samples),
        figures=account.first_samples,
        lacks_targets=is_read_through and not any(map(_has_target, samples)),
        cuts=positions[-1]["cuts"],
    )


def _has_target(sample: Sample) -> bool:
    return bool((labels_in_loss(sample) != IGNORED).any())
