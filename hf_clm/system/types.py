"""Names for the values that can be anything."""

from typing import Any, TypeAlias

# A value parsed from JSON or YAML, or one that is about to be written so.
Json: TypeAlias = Any
JsonObject: TypeAlias = dict[str, Json]
# One record of a user's data, by column name.
Row: TypeAlias = dict[str, Any]
