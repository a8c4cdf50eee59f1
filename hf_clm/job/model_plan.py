"""The plan's rows on the model, and on which parts of it train."""

from collections.abc import Iterator

from torch import nn

from hf_clm.job.job import Job
from hf_clm.model import freezing, new_tokens, quantization
from hf_clm.model.adapter_facts import base_parameter_count, describe_adapters, trained_counts
from hf_clm.model.anatomy import has_adapters, parameter_count, size_of, vocabulary_size
from hf_clm.optim import embedding_rate
from hf_clm.system.console import count, plural


def rows(job: Job, model: nn.Module) -> Iterator[tuple[str, str]]:
    """`model` may be a skeleton."""
    blueprint = job.model
    yield "Model", _model(job, model)
    if has_adapters(model):
        yield "Adapters", _adapters(job, model)
    if blueprint.new_tokens:
        texts = new_tokens.listed([token.text for token in blueprint.new_tokens])
        yield "New tokens", f"{texts}, each from the mean of its pieces; {plural(vocabulary_size(model), 'row')} in all"
    if blueprint.options.freeze and job.args.do_train:
        frozen = freezing.frozen_count(model, blueprint.options.freeze)
        yield "Frozen", f"{', '.join(freezing.patterns_in(blueprint.options.freeze))}; {count(frozen)} parameters"


def _model(job: Job, model: nn.Module) -> str:
    blueprint = job.model
    origin = blueprint.adapter or blueprint.options.model_name_or_path
    if not origin:
        origin = "from scratch" if job.objects.model is None else "the given model"
    parameters = base_parameter_count(model)
    text = f"{blueprint.config.model_type}, {origin}, {count(parameters)} parameters"
    if quantized := quantization.describe(model) or quantization.describe_planned(blueprint.options, blueprint.config):
        text += f", {quantized}"
    trained = parameter_count(model, trainable=True)
    if trained != parameters and job.args.do_train and not has_adapters(model):
        text += f", {count(trained)} trained"
    return text


def _adapters(job: Job, model: nn.Module) -> str:
    text = describe_adapters(model)
    if job.model.continued:
        text += f", continuing {job.model.continued.name}"
    text += f"; {count(parameter_count(model, trainable=True))} trained parameters"
    counts = trained_counts(model)
    if len(counts) > 1:
        text += ": " + ", ".join(f"{count(size)} in {holder}" for holder, size in counts.items())
    return text


def embedding_rate_rows(job: Job, model: nn.Module) -> Iterator[tuple[str, str]]:
    rate = job.args.embedding_learning_rate
    if rate is not None:
        size = sum(size_of(parameter) for parameter in embedding_rate.trained_parameters(model))
        yield (
            "Embedding rate",
            f"up to {rate:.4g} on that schedule, for {count(size)} parameters of embeddings and head",
        )
