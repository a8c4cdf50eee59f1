"""The JSON of the manifest and of the plan, which holds its own version and checksum."""

import json
from collections.abc import Mapping

from hf_clm.data.prepared import damage
from hf_clm.errors import UserError
from hf_clm.system import disk
from hf_clm.system.types import JsonObject


def with_checksum(content: Mapping[str, object]) -> JsonObject:
    stored = json.loads(disk.to_json(content))  # The checksum is of what is read back.
    return {**stored, "checksum": disk.digest_of(stored)}


def parse(content: bytes, label: str, latest_version: int) -> JsonObject:
    try:
        stored = json.loads(content.decode("utf-8-sig"))
        is_later = stored["format_version"] > latest_version
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise damage.damaged(label, "it is not the JSON that was written") from error
    if is_later:
        raise UserError(
            f"{label} has format version {stored['format_version']}, and this hf-clm reads up to {latest_version}. "
            "Upgrade hf-clm."
        )
    if stored.pop("checksum", None) != disk.digest_of(stored):
        raise damage.damaged(label, "it does not match its checksum")
    return stored
