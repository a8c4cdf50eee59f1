"""The option freeze: keeping parameters from training, by patterns for their names."""

from fnmatch import fnmatchcase

from torch import nn

from hf_clm.errors import UserError, suggestion
from hf_clm.model.adapter_files import is_part_of_an_adapter
from hf_clm.model.anatomy import has_adapters, has_tied_head, plain_name, size_of, vocabulary_layers
from hf_clm.system import console


def freeze(model: nn.Module, entries: list[str]) -> None:
    """The model stays as it is if the patterns are refused."""
    parameters = _by_plain_name(model)
    chosen: dict[str, nn.Parameter] = {}
    for pattern in patterns_in(entries):
        matched = {name: value for name, value in parameters.items() if _matches(name, pattern)}
        if not matched:
            raise UserError(f"freeze: no parameter's name matches {pattern!r}.{_hint(pattern, list(parameters))}")
        if not any(parameter.requires_grad for parameter in matched.values()):
            console.note(f"freeze: {pattern} has no effect, since none of what it matches would train.")
        chosen |= matched

    frozen = set(chosen.values())
    if all(parameter in frozen or not parameter.requires_grad for parameter in parameters.values()):
        raise UserError("freeze leaves nothing to train. Remove a pattern, or make it narrower.")
    if has_tied_head(model):
        _note_half_of_a_tie(model, chosen)
    for parameter in frozen:
        parameter.requires_grad_(False)


def frozen_count(model: nn.Module, entries: list[str]) -> int:
    """How many parameters the patterns have kept from training. Under adapters, the base model was frozen anyway."""
    frozen = set()
    for name, parameter in _by_plain_name(model).items():
        if _would_train(model, name) and any(_matches(name, pattern) for pattern in patterns_in(entries)):
            frozen.add(parameter)
    return sum(size_of(parameter) for parameter in frozen)


def _would_train(model: nn.Module, name: str) -> bool:
    if not has_adapters(model) or is_part_of_an_adapter(model, name):
        return True
    return name.endswith(".bias") and getattr(model.active_peft_config, "bias", None) == "all"


def patterns_in(entries: list[str]) -> list[str]:
    """A flag may give several as a,b. Within brackets a comma belongs to its pattern."""
    patterns = []
    for entry in entries:
        patterns += [entry] if "[" in entry else entry.split(",")
    return [pattern.strip() for pattern in patterns]


def _by_plain_name(model: nn.Module) -> dict[str, nn.Parameter]:
    """A shared parameter is there under each of its names."""
    return {plain_name(name): parameter for name, parameter in model.named_parameters(remove_duplicate=False)}


def _matches(name: str, pattern: str) -> bool:
    """A pattern covers whole parts of a name, so layers.1 takes all that is in that layer, and none of layers.10."""
    return fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")


def _hint(pattern: str, names: list[str]) -> str:
    """The nearest name of as many parts as the pattern has."""
    length = pattern.count(".") + 1
    candidates: set[str] = set()
    for name in names:
        parts = name.split(".")
        candidates.update(".".join(parts[start : start + length]) for start in range(len(parts)))
    return suggestion(pattern, sorted(candidates)) or f" The names look like {names[len(names) // 2]}."


def _note_half_of_a_tie(model: nn.Module, chosen: dict[str, nn.Parameter]) -> None:
    layers = vocabulary_layers(model)
    named = [name for name in layers if f"{name}.weight" in chosen and chosen[f"{name}.weight"].requires_grad]
    if len(named) == 1:
        console.note(f"freeze: {' and '.join(layers)} share one weight, so it is frozen for both.")
