"""Overrides of the rotary embeddings. transformers 5 holds them in one mapping, which any override would replace."""

import copy
from typing import Any

from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from hf_clm.errors import UserError, suggestion

# transformers 4's names for single entries. Which of them an architecture has, and for which layers, is its own affair.
_OLD_NAMES = (
    *("rope_theta", "partial_rotary_factor", "rotary_emb_base", "rotary_pct"),
    *("rope_local_base_freq", "global_rope_theta", "local_rope_theta"),
)
_NOT_SCALING = ("rope_theta", "partial_rotary_factor")
_MARK = 0.5  # valid for each of the old names, and no architecture's theta

Sections = dict[str | None, dict[str, Any]]  # by kind of layer; None where all layers share one


def keys_of(config: PreTrainedConfig) -> list[str]:
    """The keys that an override may use."""
    return ["rope_parameters", "rope_scaling", *_OLD_NAMES] if getattr(config, "rope_parameters", None) else []


def translated(config: PreTrainedConfig, changes: dict[str, Any]) -> dict[str, Any]:
    """`changes`, with all that concerns the rotary embeddings merged into the config's own `rope_parameters`."""
    named = {key: changes[key] for key in keys_of(config) if key in changes}
    if not named:
        return changes
    sections = _sections(copy.deepcopy(config.rope_parameters))
    for key, value in named.items():
        if key in _OLD_NAMES:
            if not isinstance(value, int | float) or value <= 0:
                raise UserError(f"config_overrides: {key} must be a number above 0, not {value!r}.")
            for kind, entry in _entries_behind(config, key):
                sections[kind][entry] = value
        elif not isinstance(value, dict | None):
            raise UserError(f"config_overrides: {key} must be a mapping, not {value!r}.")
        elif value and None not in _sections(value):
            for kind, own in _sections(value).items():
                sections[kind] = _merged(sections.get(kind, {}), own, is_scaling=key == "rope_scaling")
        else:
            for kind in _scaled_kinds(config):
                sections[kind] = _merged(sections[kind], value or {}, is_scaling=key == "rope_scaling" or not value)
    # A few configs declare an old name themselves, and their models may read it.
    others = {key: value for key, value in changes.items() if key not in named or key in config.to_dict()}
    return {**others, "rope_parameters": sections.get(None, sections)}


def check_types(before: PreTrainedConfig, after: PreTrainedConfig) -> None:
    """A config takes any rope_type, and the model then fails to build. One with its own code may know more of them."""
    if not keys_of(before) or hasattr(after, "auto_map"):
        return
    own = [section.get("rope_type") for section in _sections(before.rope_parameters).values()]
    for section in _sections(after.rope_parameters).values():
        if (kind := section.get("rope_type")) not in ("default", *own, *ROPE_INIT_FUNCTIONS):
            hint = suggestion(str(kind), ROPE_INIT_FUNCTIONS) or f" Choose from {', '.join(ROPE_INIT_FUNCTIONS)}."
            raise UserError(f"config_overrides: rope_type {kind!r} is not known to transformers.{hint}")


def _sections(parameters: dict[str, Any]) -> Sections:
    nested: Sections = {kind: own for kind, own in parameters.items() if isinstance(own, dict)}
    return nested or {None: parameters}


def _merged(before: dict[str, Any], given: dict[str, Any], is_scaling: bool) -> dict[str, Any]:
    """Another way of scaling replaces the old one's entries. Theta and the rotated share stay unless they are named."""
    kind = given.get("rope_type", given.get("type"))
    if kind is None and "factor" in given and before.get("rope_type") == "default":
        raise UserError('config_overrides: rope_scaling needs a type, as in {"rope_type": "linear", "factor": 2}.')
    if (is_scaling and not given) or kind not in (None, before.get("rope_type")):
        before = {key: before[key] for key in _NOT_SCALING if key in before}
    return {**before, **given}


def _probe(config: PreTrainedConfig, key: str, value: object) -> Sections:
    """What the architecture makes of one old key on its own."""
    stated = {name: own for name, own in config.to_dict().items() if name not in keys_of(config)}
    return _sections(type(config).from_dict({**stated, key: value}).rope_parameters)


def _entries_behind(config: PreTrainedConfig, key: str) -> list[tuple[str | None, str]]:
    one, other = _probe(config, key, _MARK), _probe(config, key, 2 * _MARK)
    entries = [(kind, entry) for kind in one for entry in one[kind] if one[kind][entry] != other[kind].get(entry)]
    if not entries and key in _NOT_SCALING:  # as for GPT-NeoX, whose old name for it is another
        entries = [(kind, key) for kind in _sections(config.rope_parameters)]
    if not entries:
        raise UserError(f"config_overrides: {config.model_type} has no setting {key!r}. Set it in rope_parameters.")
    return entries


def _scaled_kinds(config: PreTrainedConfig) -> list[str | None]:
    """The kinds of layers that scaling applies to. Those with a sliding window are often spared."""
    kinds = list(_sections(config.rope_parameters))
    if kinds == [None]:
        return kinds
    probed = _probe(config, "rope_scaling", {"rope_type": "linear", "factor": 2.0})
    return [kind for kind in kinds if "factor" in probed.get(kind, {})] or kinds
