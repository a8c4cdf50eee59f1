"""What TRL's keys, and `recipe: trl`, mean for our model and data options. defaults.py has its training defaults."""

import os
from collections.abc import Set

from hf_clm.config import overrides, trl_options, values
from hf_clm.config.adapter_rules import LORA_KEYS
from hf_clm.config.arguments import NO_LENGTH_LIMIT, PEFTS_OWN_TARGETS
from hf_clm.config.registry import all_options
from hf_clm.config.trl_options import COUNTERPARTS, ONLY_IN_TRL, TrlArguments
from hf_clm.errors import UserError
from hf_clm.system.types import Json, JsonObject

# The keywords of from_pretrained that an option of ours stands for.
_LOADING_KEYWORDS = {
    "dtype": "dtype",
    "torch_dtype": "dtype",
    "attn_implementation": "attn_implementation",
    "revision": "model_revision",
    "trust_remote_code": "trust_remote_code",
    "cache_dir": "cache_dir",
    "token": "token",
}
_IDLE_LOADING_KEYWORDS = {
    "device_map": "each process holds the model on its own device",
    "low_cpu_mem_usage": "weights always load that way",
    "use_cache": "training keeps no key-value cache, and exports keep the model's own setting",
}
_REFUSED_LOADING_KEYWORDS = {
    "quantization_config": "Set load_in_4bit or load_in_8bit",
    "use_kernels": "It runs code from the hub, and the tuned path has kernels of its own. Remove it",
}
_OUR_KEYS_FOR_EVALUATION_DATA = ("validation_file", "validation_split", "validation_split_percentage")


class Translation:
    """Reads the given settings, and changes none of them."""

    def __init__(self, given: JsonObject, *, covered: Set[str] = frozenset(), only_scores: bool = False) -> None:
        """Keys in `covered` are supplied another way. `only_scores` says that the command is not one that trains."""
        self.given = given
        self.options = TrlArguments(**{key: given[key] for key in TrlArguments.__annotations__ if key in given})
        self.follows_trl = given.get("recipe") == "trl"
        self.implied: JsonObject = {}  # our options' values, over the given ones; None takes a given one away
        self.implied_for_evaluation: JsonObject = {}  # over those, for the evaluation data
        self.problems: list[str] = []
        self.notices: list[str] = []

        if not self.follows_trl and given.keys().isdisjoint(ONLY_IN_TRL):
            return
        self._other_names()
        self._loading()
        self._router_loss()
        self._adapters()
        self._quantization()
        self._data_sets()
        self._samples()
        self._order()
        if not only_scores:
            self._training_and_evaluation(covered)
        self._test_split(covered)
        self._trackers_and_environment()
        self._speed_and_memory()
        self._unsupported()

    def _value(self, name: str) -> Json:
        return self.implied.get(name, self.given.get(name))

    def _default(self, name: str, value: Json) -> None:
        if self._value(name) is None:
            self.implied[name] = value

    def _drop(self, name: str, *, because: str | None = None) -> None:
        if name in self.given:
            self.implied[name] = None
            if because:
                self._note_as_idle(name, because)

    def _note_as_idle(self, key: str, reason: str) -> None:
        self.notices.append(f"{key} has no effect: {reason}.")

    def _stand_for_counterpart(self, key: str, value: Json) -> None:
        name = COUNTERPARTS[key]
        if self.given.get(name, value) != value:
            self.problems.append(
                f"{key} and {name} are one setting, given as {value!r} and {self.given[name]!r}. Keep one of them."
            )
        self.implied[name] = value

    def _other_names(self) -> None:
        options = self.options
        if options.dataset_num_proc:
            self._stand_for_counterpart("dataset_num_proc", options.dataset_num_proc)
        # Rows of another shape need no column named text, so the default must not ask for one.
        if options.dataset_text_field != "text":
            self._stand_for_counterpart("dataset_text_field", options.dataset_text_field)
        template = self.given.get("chat_template_path")
        if template and template.endswith((".jinja", ".j2")):
            self._stand_for_counterpart("chat_template_path", template)
            self._drop("chat_template_path")
        elif template and "chat_template" in self.given:
            self.problems.append("chat_template_path and chat_template both name the template. Keep one of them.")

    # The model

    def _loading(self) -> None:
        """As in TRL, model_init_kwargs beats the keys beside it, and what from_pretrained lacks goes to the config."""
        for_the_config = {}
        for key, value in (self.options.model_init_kwargs or {}).items():
            label = f"model_init_kwargs: {key}"
            if key in _LOADING_KEYWORDS:
                self._take_loading_keyword(label, _LOADING_KEYWORDS[key], value)
            elif key in _IDLE_LOADING_KEYWORDS:
                self._note_as_idle(label, _IDLE_LOADING_KEYWORDS[key])
            elif key not in _REFUSED_LOADING_KEYWORDS:
                for_the_config[key] = value
            elif value:
                self.problems.append(f"{label} is not supported. {_REFUSED_LOADING_KEYWORDS[key]}.")
        if for_the_config:
            try:
                self.implied["config_overrides"] = for_the_config | overrides.parse(self.given.get("config_overrides"))
            except UserError as error:
                self.problems.append(str(error))

    def _take_loading_keyword(self, label: str, name: str, value: Json) -> None:
        if value is None or (name == "token" and isinstance(value, bool)):  # true asks for the saved login
            return
        try:
            value = values.convert(all_options()[name], str(value) if name == "token" else value)
        except ValueError as error:
            self.problems.append(f"{label} {error}")
            return
        if self.given.get(name, value) != value:
            self._note_as_idle(name, "model_init_kwargs has another value for it")
        self.implied[name] = value

    def _router_loss(self) -> None:
        if self.follows_trl:
            self._default("router_aux_loss_coef", "auto")

    def _adapters(self) -> None:
        use_peft = self.options.use_peft
        if self.given.get("peft_config") or self.given.get("adapter_name_or_path"):
            if use_peft is False:
                self._note_as_idle("use_peft false", "peft_config or adapter_name_or_path asks for adapters")
        elif use_peft:
            self._default("lora_r", trl_options.LORA_RANK)
            if self.follows_trl:
                self._default("lora_alpha", trl_options.LORA_ALPHA)
                self._default("lora_dropout", trl_options.LORA_DROPOUT)
                self._default("lora_target_modules", [PEFTS_OWN_TARGETS])
        elif use_peft is False or self.follows_trl:
            self._leave_lora_off()
        elif "lora_r" not in self.given:
            trls_defaults = {"lora_alpha": trl_options.LORA_ALPHA, "lora_dropout": trl_options.LORA_DROPOUT}
            for name, trls_default in trls_defaults.items():
                if self.given.get(name) == trls_default:
                    self._drop(name, because="neither use_peft nor lora_r turns LoRA on")

    def _leave_lora_off(self) -> None:
        stated = [name for name in LORA_KEYS if self.given.get(name) not in (None, False)]
        if stated:
            verb = "has" if len(stated) == 1 else "have"
            self.notices.append(
                f"{', '.join(stated)} {verb} no effect without use_peft: true. All weights are trained."
            )
        for name in LORA_KEYS:
            self._drop(name)
        for name in ("load_in_4bit", "load_in_8bit"):
            if self.given.get(name):
                self.problems.append(f"{name} freezes the model, so only adapters can train. Set use_peft: true.")
                self._drop(name)

    def _quantization(self) -> None:
        if self.follows_trl and not self.given.get("load_in_4bit"):
            for name in ("bnb_4bit_quant_type", "use_bnb_nested_quant"):
                if self.given.get(name) not in (None, all_options()[name].default):
                    self._drop(name, because="it needs load_in_4bit")

    # The data

    def _data_sets(self) -> None:
        options = self.options
        if self.given.get("datasets"):
            self._drop("dataset_name", because="datasets names the data")
            if options.dataset_config:
                self._note_as_idle("dataset_config", "each entry of datasets has its own name")
            if options.dataset_streaming:
                self._note_as_idle("dataset_streaming", "it is streaming that streams datasets")
        else:
            self._drop("datasets")
            self._drop("test_split_size", because="it splits datasets; use validation_split_percentage")
            if options.dataset_config:
                self._stand_for_counterpart("dataset_config", options.dataset_config)
            if options.dataset_streaming:  # `streaming: false` does not contradict it, since in TRL that is another key
                self.implied["streaming"] = True

        # TRL's defaults for the splits must not ask for splits of files, which have none.
        if not self._value("dataset_name"):
            if self.given.get("dataset_train_split") == "train":
                self._drop("dataset_train_split")
            if self.given.get("dataset_test_split") == "test" and not self._has_a_folder_to_split():
                self._drop("dataset_test_split")

    def _has_a_folder_to_split(self) -> bool:
        paths = self.given.get("validation_file") or self.given.get("train_file") or []
        paths = [paths] if isinstance(paths, str) else paths
        return any(isinstance(path, str) and os.path.isdir(os.path.expanduser(path)) for path in paths)

    def _samples(self) -> None:
        options, packing = self.options, self.given.get("packing")
        for key in options.dataset_kwargs or {}:
            if key != "skip_prepare_dataset":
                self._note_as_idle(f"dataset_kwargs: {key}", "TRL does not read it either")
        if (options.dataset_kwargs or {}).get("skip_prepare_dataset"):
            if packing or self.given.get("max_length") not in (None, trl_options.MAX_LENGTH):
                self.notices.append("packing and max_length have no effect under skip_prepare_dataset.")
            self.implied |= {"packing": False, "max_length": NO_LENGTH_LIMIT}
            return

        self._max_length()
        self.implied |= self._packing_and_cutting(packing)
        if options.eval_packing is not None and options.eval_packing != packing:
            self.implied_for_evaluation = {
                "packing": options.eval_packing,
                "too_long": self.given.get("too_long"),
                **self._packing_and_cutting(options.eval_packing),
            }
        if options.packing_strategy != "bfd" and packing is not True and not options.eval_packing:
            self._note_as_idle("packing_strategy", "it needs packing: true")

    def _max_length(self) -> None:
        length = self.given.get("max_length")
        if "block_size" in self.given:
            if length not in (None, trl_options.MAX_LENGTH):
                self._stand_for_counterpart("max_length", length)
        elif "max_length" in self.given and length is None:
            self.implied["max_length"] = NO_LENGTH_LIMIT
        elif self.follows_trl:
            self._default("max_length", trl_options.MAX_LENGTH)

    def _packing_and_cutting(self, packing: bool | str | None) -> JsonObject:
        """The values of packing and too_long for data that is packed so, in TRL's sense of the word."""
        strategy = self.options.packing_strategy
        # Without the recipe, `packing: true` is ours, and joins rows, unless a strategy shows that it is TRL's.
        is_trls_packing = self.follows_trl or "packing_strategy" in self.given
        implied: JsonObject = {}
        if packing is True and is_trls_packing and strategy != "wrapped":
            implied = {"packing": "whole", "too_long": "split" if strategy == "bfd_split" else "truncate"}
        elif packing is True and is_trls_packing:
            implied = {"too_long": "split"}
        elif packing is not True and (self.follows_trl or self.given.get("max_length")):
            implied = {"too_long": "truncate"}
        if packing is None and self.follows_trl:
            implied["packing"] = False
        if "too_long" in self.given:
            implied.pop("too_long", None)
        return implied

    def _order(self) -> None:
        is_streamed = self._value("streaming")
        if self.options.shuffle_dataset:
            if self.given.get("train_sampling_strategy") == "sequential":
                self.implied["train_sampling_strategy"] = "random"
                self.notices.append(
                    "shuffle_dataset beats train_sampling_strategy sequential, and shuffles each epoch."
                )
            if self._value("packing") is True:
                self.notices.append("shuffle_dataset shuffles the blocks. Rows are joined in the data's own order.")
        elif is_streamed and self.follows_trl and self.given.get("train_sampling_strategy", "random") == "random":
            self.implied["train_sampling_strategy"] = "sequential"  # Trainer cannot shuffle a stream.
        if is_streamed and self.follows_trl and self.given.get("dataloader_num_workers"):
            self._drop("dataloader_num_workers", because="a stream is read in threads")
            self._drop("dataloader_prefetch_factor")

    # The run

    def _training_and_evaluation(self, covered: Set[str]) -> None:
        """`trl sft` reads neither do_train nor do_eval, and its saved arguments have do_train false."""
        given = self.given
        if self.follows_trl or (given.get("do_train") is False and not given.get("do_eval")):
            self.implied["do_train"] = True
        if not self.follows_trl:
            if given.get("do_eval") and not given.get("do_train"):
                self.notices.append(
                    "do_eval without do_train only evaluates. To train, as `trl sft` would, set recipe: trl."
                )
            return
        if given.get("do_eval") and not given.get("do_train") and "eval_strategy" not in given:
            self.notices.append("recipe trl always trains, as `trl sft` does. To only evaluate, use `hf-clm eval`.")
        asked_in_our_way = any(key in given or key in covered for key in _OUR_KEYS_FOR_EVALUATION_DATA)
        if given.get("eval_strategy", "no") == "no" and not asked_in_our_way:
            self.implied["eval_strategy"] = "no"
            for name in ("do_eval", "eval_steps"):
                self._drop(name, because="it is eval_strategy that turns evaluation on" if given.get(name) else None)

    def _test_split(self, covered: Set[str]) -> None:
        if not self.follows_trl or not self._value("dataset_name"):
            return
        if not any(key in self.given or key in covered for key in _OUR_KEYS_FOR_EVALUATION_DATA):
            self._default("dataset_test_split", "test")
        elif self.given.get("dataset_test_split") == "test":
            self._drop("dataset_test_split")

    def _trackers_and_environment(self) -> None:
        if self.follows_trl:
            if self.given.get("project") == "huggingface":  # Trainer's default, which WANDB_PROJECT beats
                self._drop("project")
            elif "report_to" not in self.given:
                self._drop("project", because="under recipe trl it is report_to that turns a tracker on")

        missing = []
        for name, value in (self.options.env or {}).items():
            if name == "WANDB_PROJECT":
                self._wandb_project(str(value))
            elif os.environ.get(str(name), "").lower() != str(value).lower():
                missing.append(str(name))
        if missing:
            self.problems.append(
                f"env: settings cannot change the environment, where a variable can load code. "
                f"Set {', '.join(missing)} to the same in the shell, or remove {'it' if len(missing) == 1 else 'them'}."
            )

    def _wandb_project(self, project: str) -> None:
        if {"wandb", "all"}.isdisjoint(self.given.get("report_to", [])):
            self._note_as_idle("env: WANDB_PROJECT", "report_to does not name wandb")
        elif self._value("project") not in (None, "huggingface", project):
            self.problems.append("project and env: WANDB_PROJECT name different projects. Keep one of them.")
        else:
            self.implied["project"] = project

    def _speed_and_memory(self) -> None:
        """None of these changes the result."""
        options = self.options
        if options.padding_free:
            self._note_as_idle("padding_free", "the tuned path lays rows end to end where that is faster")
        if options.pad_to_multiple_of not in ("auto", None):
            self._note_as_idle("pad_to_multiple_of", "the tuned path picks the padding")
        if options.bnb_4bit_quant_storage not in (None, "uint8"):
            self._note_as_idle("bnb_4bit_quant_storage", "4-bit weights are stored as bytes, to the same result")
        if options.ignore_bias_buffers:
            self._note_as_idle("ignore_bias_buffers", "`trl sft` does not read it either")
        if options.activation_offloading:
            self._note_as_idle(
                "activation_offloading",
                "to move activations to the CPU, use activation_checkpointing with its kwargs {offload: true}",
            )
        checkpointing = self.given.get("activation_checkpointing_kwargs")
        if isinstance(checkpointing, dict) and "selective" in checkpointing:
            others = {key: value for key, value in checkpointing.items() if key != "selective"}
            self.implied["activation_checkpointing_kwargs"] = others or None
            if checkpointing["selective"]:
                self._note_as_idle("activation_checkpointing_kwargs: selective", "whole layers are computed again")

    def _unsupported(self) -> None:
        options = self.options
        if options.loss_type == "dft":
            self.problems.append(
                "loss_type dft is not supported: the loss is the cross-entropy. "
                "Remove it, or pass your own loss to hf_clm.train as compute_loss_func."
            )
        truncates = self._value("too_long") == "truncate" and self._value("max_length") != NO_LENGTH_LIMIT
        if options.truncation_mode == "keep_end" and truncates and self._value("packing") != "whole":
            self.problems.append(
                "truncation_mode keep_end is not supported: a chat would lose its start. "
                "Remove it, or set too_long to drop or split."
            )
        elif options.truncation_mode == "keep_end":
            self._note_as_idle("truncation_mode", "it applies to rows that are truncated and not packed")
        if options.lora_task_type != "CAUSAL_LM" and self._value("lora_r"):
            self.problems.append(
                f"lora_task_type {options.lora_task_type} is not supported: hf-clm trains causal language models. "
                "Remove it."
            )
        elif options.lora_task_type != "CAUSAL_LM":
            self._note_as_idle("lora_task_type", "no new LoRA adapters are trained")
