"""The end of a run, tried at its start: all that saving does, with one number in place of each weight."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from accelerate.utils import is_compiled_module
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin
from transformers.trainer_utils import align_special_tokens

from hf_clm.errors import RunError, UserError, first_line
from hf_clm.model.adapter_files import write_adapters
from hf_clm.model.anatomy import is_quantized, language_model
from hf_clm.model.export import has_adapters, write_whole_model
from hf_clm.model.merging import merge_in_place, require_a_merge
from hf_clm.model.origin import ModelOrigin
from hf_clm.model.skeleton import empty_model, is_built_from_its_config
from hf_clm.model.twin import twin_of, weightless_twin_of
from hf_clm.model.verification import difference_when_loaded, difference_without_hooks
from hf_clm.system import console, internals

if TYPE_CHECKING:
    from peft import PeftModel


def rehearse_export(
    model: nn.Module, tokenizer: PreTrainedTokenizerBase | None, origin: ModelOrigin | None = None
) -> set[str]:
    """The names that the final export will put in the run folder. Raises UserError if it, or a checkpoint, would fail.

    The model may be sharded or have no weights. It stays as it is, and no other rank takes part.
    """
    if any(is_compiled_module(module) for module in model.modules()):
        raise UserError(
            "the saved model would not load: torch.compile's wrapper renames its weights. "
            "Pass the model itself, and set torch_compile: true."
        )
    origin = origin or ModelOrigin.of(model)
    twin = weightless_twin_of(model)
    with tempfile.TemporaryDirectory(prefix="hf-clm-rehearsal-") as name, torch.random.fork_rng([]):
        folder = Path(name)
        if isinstance(tokenizer, PreTrainedTokenizerBase | ProcessorMixin):
            align_special_tokens(language_model(twin), tokenizer)  # as Trainer will
        if tokenizer is not None:
            with _refused("the tokenizer cannot be saved", "Correct it, or use another"):
                tokenizer.save_pretrained(folder)
        if has_adapters(twin):
            twin = _rehearse_adapters(folder / "adapter", twin, origin)
        _rehearse_whole_model(folder, twin, origin)
        if _may_be_changed_by_hand(model, origin):
            _check_same_logits(model, folder)
            _warn_of_hooks(model)
        return {path.name for path in folder.iterdir()} | {"README.md", "manifest.json"}


def _rehearse_adapters(folder: Path, model: "PeftModel", origin: ModelOrigin) -> PreTrainedModel:
    """Returns the merged model."""
    if is_quantized(model):
        raise UserError(
            "the adapters cannot be merged: rounding to quantized weights would lose much of what they learn. "
            "Load the model without quantization_config."
        )
    cannot_merge = "the adapters cannot be merged", "Change their config, or use another method, such as LoRA"
    with _refused(*cannot_merge):
        require_a_merge(model)
    with _refused("the adapters cannot be saved", "Correct their config"):
        write_adapters(folder, model, origin, _one_number_each(model))
    with _refused(*cannot_merge):
        return _merged(model)


def _merged(model: "PeftModel") -> PreTrainedModel:
    try:
        return merge_in_place(model)
    except (NotImplementedError, RuntimeError) as error:
        if "meta" not in str(error).lower():
            raise
        return model.unload()  # the method has a merge, which reads values that the meta device lacks


def _rehearse_whole_model(folder: Path, model: PreTrainedModel, origin: ModelOrigin) -> None:
    if model.can_generate():
        with _refused("the generation config cannot be saved", "Correct the model's generation config"):
            internals.accept_as_published(model.generation_config)
            model.generation_config.save_pretrained(folder)
            GenerationConfig.from_pretrained(folder)
    model.hf_quantizer = None  # which would save the model's own weights in place of these
    with _refused("the model cannot be saved", "Correct the model or its config"):
        write_whole_model(folder, model, origin, _one_number_each(model), save_original_format=False)
        internals.as_in_the_files(model, model.state_dict())
    if is_quantized(model) or internals.saves_its_own_adapter(model) or not is_built_from_its_config(model):
        return
    with _refused("the saved model would not load", "Correct the model's config"):
        config = type(model.config).from_pretrained(folder)
        rebuilt = empty_model(config, config.dtype, type(model))
    _check_same_weights(model, rebuilt)


def _check_same_weights(model: PreTrainedModel, rebuilt: PreTrainedModel) -> None:
    """A loader builds the model from its config, and so loses layers that were replaced by hand."""
    own = {name: list(value.shape) for name, value in model.state_dict().items()}
    for name, parameter in rebuilt.named_parameters():
        if own.get(name) != list(parameter.shape):
            found = f"the model's is {own[name]}" if name in own else "the model has no such weight"
            raise UserError(
                f"the saved model would not load: its config asks for {name} of shape {list(parameter.shape)}, and "
                f"{found}. Change the config along with the layers."
            )


def _may_be_changed_by_hand(model: nn.Module, origin: ModelOrigin) -> bool:
    """A model that came as an object, with its weights at hand. One that we loaded was built from its config."""
    if origin.loaded_by_us or is_quantized(model) or internals.is_partitioned(model):
        return False
    return all(type(parameter) is nn.Parameter and not parameter.is_meta for parameter in model.parameters())


def _check_same_logits(model: nn.Module, folder: Path) -> None:
    """Adapters are left out, since peft merges them into whatever base they are on."""
    twin: PreTrainedModel | PeftModel = twin_of(model, _detached_weights(model))
    base = twin.unload() if has_adapters(twin) else twin
    weights, saved_config = _detached_weights(base), type(base.config).from_pretrained(folder)
    saved = internals.as_in_the_files(base, weights)
    if difference := difference_when_loaded(base, weights, None, config=saved_config, state_dict=saved):
        raise UserError(
            f"the saved model would not be this one: {difference}. A loader builds it from its config, so change the "
            "config before the model is built, and not the layers or the config afterwards."
        )


def _warn_of_hooks(model: nn.Module) -> None:
    """No error, since the user may mean to put them on the export too."""
    if difference := difference_without_hooks(model):
        console.warn(
            f"the model has a hook or a replaced forward, which no export holds. Without it, {difference}. "
            "Add it again after loading the export."
        )


def _detached_weights(model: nn.Module) -> dict[str, Tensor]:
    """The model's state dict, in which tied weights are one tensor."""
    state = model.state_dict(keep_vars=True)
    detached = {id(value): value.detach() for value in state.values()}
    return {name: detached[id(value)] for name, value in state.items()}


def _one_number_each(model: nn.Module) -> dict[str, Tensor]:
    """Tied as the weights are, since saving refuses ties that the model does not declare."""
    state = model.state_dict(keep_vars=True)
    numbers = {id(value): torch.zeros([1] * value.dim(), dtype=value.dtype) for value in state.values()}
    return {name: numbers[id(value)] for name, value in state.items()}


@contextmanager
def _refused(what: str, fix: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None:  # transformers raises such for a file that it cannot parse
            raise UserError(f"{what}: {first_line(error)}. {fix}.") from error
        raise RunError(
            f"cannot write to the temporary folder {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to another."
        ) from error
    except Exception as error:  # each library has its own
        raise UserError(f"{what}: {first_line(error)}. {fix}.") from error
