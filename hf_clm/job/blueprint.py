"""A job's model before its weights are loaded: its config and tokenizer, and how to load the rest."""

import contextlib
import copy
import dataclasses
from dataclasses import dataclass
from functools import cached_property

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from hf_clm.backends.backend import Backend
from hf_clm.config.arguments import ModelArguments
from hf_clm.model import downloads, loading, lora
from hf_clm.model.anatomy import language_model, parameter_count
from hf_clm.model.origin import LoadedModel, ModelOrigin, remember_origin
from hf_clm.model.skeleton import empty_model
from hf_clm.system import internals, ranks


@dataclass(frozen=True)
class Blueprint:
    options: ModelArguments  # pinned to the commits
    commits: dict[str, str]  # of the model, the tokenizer and the data set, where they come from the hub
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase | None
    # The tokenizer that the embeddings must cover. One that merely lies beside the model must not change it.
    fitted_to: PreTrainedTokenizerBase | None
    adapter: str | None = None  # a folder with an adapter, to merge into the model before training
    given_model: nn.Module | None = None  # from Python, so there is nothing to load

    @property
    def vocabulary_size(self) -> int:
        return max(self.config.get_text_config().vocab_size, len(self.fitted_to or ()))

    @cached_property
    def skeleton(self) -> nn.Module:
        """The model without weights."""
        options = self.options
        config = copy.deepcopy(self.config)
        config.get_text_config().vocab_size = self.vocabulary_size
        if options.attn_implementation:
            config = type(config).from_dict(config.to_dict(), attn_implementation=options.attn_implementation)
        model = empty_model(config, loading.weight_dtype(options, config), trust_remote_code=options.trust_remote_code)
        return lora.add_adapters(model, options, seed=0, empty=True) if options.lora_r else model

    def load(self, backend: Backend, seed: int) -> LoadedModel:
        """Every rank must call this."""
        if self.given_model is not None:
            model = self.given_model
            origin = ModelOrigin.of(model)
        else:
            with _sharded_only_if(self._is_sharded_as_it_loads(backend)):
                model = ranks.run_and_share(lambda: self._load_weights(seed))
            name = self.options.model_name_or_path
            origin = dataclasses.replace(ModelOrigin.of(model), base_name=name, loaded_by_us=True)
        with _sharded_only_if(internals.is_partitioned(model)):
            loaded = self._made_ready_to_train(model, origin, seed)
        remember_origin(loaded.model, loaded.origin)
        return loaded

    def _is_sharded_as_it_loads(self, backend: Backend) -> bool:
        if self.adapter or backend.largest_loaded_whole is None:  # An adapter can be merged only into whole weights.
            return False
        return parameter_count(self.skeleton) >= backend.largest_loaded_whole

    def _load_weights(self, seed: int) -> PreTrainedModel:
        with downloads.naming_cache_errors(self.options.cache_dir):
            return loading.load_model(self.options, copy.deepcopy(self.config), seed)

    def _made_ready_to_train(self, model: nn.Module, origin: ModelOrigin, seed: int) -> LoadedModel:
        if loading.grow_embeddings(language_model(model), self.fitted_to, seed):
            origin = dataclasses.replace(origin, embeddings_grown=True)
        if self.adapter:
            model, earlier_adapter = lora.with_adapter_merged(language_model(model), self.adapter)
            origin = dataclasses.replace(origin, earlier_adapter=earlier_adapter)
        if self.options.lora_r:
            model = lora.add_adapters(model, self.options, seed)  # type: ignore[arg-type]
            if origin.earlier_adapter:
                lora.note_large_adapters(origin.earlier_adapter)
        return LoadedModel(model, origin)


def _sharded_only_if(is_wanted: bool) -> contextlib.AbstractContextManager[object]:
    """Under ZeRO-3, transformers shards every module that it makes unless it is told not to."""
    return contextlib.nullcontext() if is_wanted else internals.zero_init_off()
