"""The end of a run, tried at its start: all that saving does, with one number in place of each weight."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from accelerate.utils import is_compiled_module
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin
from transformers.trainer_utils import align_special_tokens

from hf_clm.errors import RunError, UserError, first_line
from hf_clm.model import dequantizing, quantization
from hf_clm.model.adapter_facts import adapter_methods
from hf_clm.model.adapter_files import is_part_of_an_adapter, write_adapters
from hf_clm.model.anatomy import has_adapters, is_quantized, language_model
from hf_clm.model.export import write_generation_config, write_whole_model
from hf_clm.model.merging import merge_in_place, require_a_merge
from hf_clm.model.origin import ModelOrigin
from hf_clm.model.skeleton import empty_model, is_built_from_its_config
from hf_clm.model.twin import twin_of, weightless_twin_of
from hf_clm.model.verification import difference_when_loaded, difference_without_hooks
from hf_clm.system import console, internals

if TYPE_CHECKING:
    from peft import PeftModel

_CANNOT_MERGE = "the adapters cannot be merged"
_FIX_FOR_MERGING = "Change their config, or use another method, such as LoRA"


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
    if has_adapters(model) and quantization.quantized_layers(model):
        twin = _plain_weightless_twin_of(model)
    else:
        twin = weightless_twin_of(model)
    with tempfile.TemporaryDirectory(prefix="hf-clm-rehearsal-") as temporary, torch.random.fork_rng(devices=[]):
        folder = Path(temporary)
        if isinstance(tokenizer, PreTrainedTokenizerBase | ProcessorMixin):
            align_special_tokens(language_model(twin), tokenizer)  # Trainer will do this to the real model
        if tokenizer is not None:
            with _failure_means("the tokenizer cannot be saved", "Correct it, or use another"):
                tokenizer.save_pretrained(folder)
        if has_adapters(twin):
            whole_model = _rehearse_adapters(folder / "adapter", twin, origin)
        else:
            whole_model = language_model(twin)
        _rehearse_whole_model(folder, whole_model, origin)
        if _may_be_changed_by_hand(model, origin):
            _check_same_logits(model, folder)
            _warn_of_hooks(model)
        return {path.name for path in folder.iterdir()} | {"README.md", "manifest.json"}


def _plain_weightless_twin_of(model: "PeftModel") -> nn.Module:
    """The merged export of a quantized model is built anew from the config, which must so describe every weight."""
    with _failure_means(f"{_CANNOT_MERGE} into a quantized model of this class", "Load it without quantization"):
        twin = weightless_twin_of(dequantizing.plain_skeleton_of(model))
    built = dict(twin.named_parameters(remove_duplicate=False))
    actual = dict(model.named_parameters(remove_duplicate=False))
    if differing := built.keys() ^ actual.keys():
        raise UserError(
            f"{_CANNOT_MERGE}: the quantized model and its config disagree about {min(differing)}. "
            "Change the config along with the layers."
        )
    for name, parameter in actual.items():
        # Such a method has taken the shape of the packed bytes for that of the weight.
        if is_part_of_an_adapter(model, name) and parameter.shape != built[name].shape:
            raise UserError(
                f"peft cannot put {' and '.join(adapter_methods(model))} on quantized layers. "
                "Use another method, such as LoRA, or do not quantize."
            )
    return twin


def _rehearse_adapters(folder: Path, model: "PeftModel", origin: ModelOrigin) -> PreTrainedModel:
    """Save the adapters alone, and return the model with them merged in."""
    if is_quantized(model):
        raise UserError(
            f"{_CANNOT_MERGE} into weights that another library than bitsandbytes has quantized. "
            "Start from the unquantized model, with load_in_4bit: true if it must be small."
        )
    with _failure_means(_CANNOT_MERGE, _FIX_FOR_MERGING):
        require_a_merge(model)
    with _failure_means("the adapters cannot be saved", "Correct their config"):
        write_adapters(folder, model, origin, _one_number_each(model))
    with _failure_means(_CANNOT_MERGE, _FIX_FOR_MERGING):
        return _merge_without_weights(model)


def _merge_without_weights(model: "PeftModel") -> PreTrainedModel:
    try:
        return merge_in_place(model)
    except (NotImplementedError, RuntimeError) as error:
        if "meta" not in str(error).lower():
            raise
        return model.unload()  # the method can merge, but it reads values to do so, which the meta device lacks


def _rehearse_whole_model(folder: Path, model: PreTrainedModel, origin: ModelOrigin) -> None:
    if model.can_generate():
        with _failure_means("the generation config cannot be saved", "Correct the model's generation config"):
            write_generation_config(folder, model)
            GenerationConfig.from_pretrained(folder)
    # A quantizer would save the model's own weights in place of our stand-ins.
    model.hf_quantizer = None  # type: ignore[assignment]
    with _failure_means("the model cannot be saved", "Correct the model or its config"):
        write_whole_model(folder, model, origin, _one_number_each(model), save_original_format=False)
        # The conversion to the published layout needs the real shapes, so we try it on the meta weights.
        internals.as_in_the_files(model, model.state_dict())
    if is_quantized(model) or internals.saves_its_own_adapter(model) or not is_built_from_its_config(model):
        return
    with _failure_means("the saved model would not load", "Correct the model's config"):
        config = type(model.config).from_pretrained(folder)
        rebuilt = empty_model(config, cast(torch.dtype, config.dtype), model_class=type(model))
    _check_same_weights(model, rebuilt)


def _check_same_weights(model: PreTrainedModel, rebuilt: PreTrainedModel) -> None:
    """A loader builds the model from its config, and so loses layers that were replaced by hand."""
    shapes = {name: list(value.shape) for name, value in model.state_dict().items()}
    for name, parameter in rebuilt.named_parameters():
        if shapes.get(name) == list(parameter.shape):
            continue
        actual = f"the model's is {shapes[name]}" if name in shapes else "the model has no such weight"
        raise UserError(
            f"the saved model would not load: its config asks for {name} of shape {list(parameter.shape)}, and "
            f"{actual}. Change the config along with the layers."
        )


def _may_be_changed_by_hand(model: nn.Module, origin: ModelOrigin) -> bool:
    """True for a model that came as an object, as long as this rank holds all its weights to check it with."""
    if origin.loaded_by_us or is_quantized(model) or internals.is_partitioned(model):
        return False
    return all(type(parameter) is nn.Parameter and not parameter.is_meta for parameter in model.parameters())


def _check_same_logits(model: nn.Module, folder: Path) -> None:
    """Adapters are left out, since peft merges them into whatever base they are on."""
    twin = twin_of(model, _detached_weights(model))
    base = twin.unload() if has_adapters(twin) else language_model(twin)
    weights = _detached_weights(base)
    saved_config = type(base.config).from_pretrained(folder)
    saved_weights = internals.as_in_the_files(base, weights)
    if difference := difference_when_loaded(base, weights, config=saved_config, state_dict=saved_weights):
        raise UserError(
            f"the saved model would not be this one: {difference}. A loader builds it from its config, so change the "
            "config before the model is built, and not the layers or the config afterwards."
        )


def _warn_of_hooks(model: nn.Module) -> None:
    """This is no error, since the user may mean to put them on the export too."""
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
    """A stand-in of one number for each weight. They are tied as the weights are, since saving checks the ties."""
    state = model.state_dict(keep_vars=True)
    numbers = {id(value): torch.zeros([1] * value.dim(), dtype=value.dtype) for value in state.values()}
    return {name: numbers[id(value)] for name, value in state.items()}


@contextmanager
def _failure_means(problem: str, fix: str) -> Iterator[None]:
    """Turn any error into one that states the problem, its cause and the fix."""
    try:
        yield
    except OSError as error:
        if error.errno is None:  # transformers raises an OSError without one for a file that it cannot parse
            raise UserError(f"{problem}: {first_line(error)}. {fix}.") from error
        raise RunError(
            f"cannot write to the temporary folder {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to another."
        ) from error
    except Exception as error:  # each library raises errors of its own classes
        raise UserError(f"{problem}: {first_line(error)}. {fix}.") from error
