"""Everything about a run that can be settled without its weights: arguments, tokenizer, config, data and folder."""

import contextlib
import copy
import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from . import console, disk, internals, metrics, ranks
from .checkpoints import identity
from .config.settings import Settings
from .config.training import ClmTrainingArguments
from .data import ledger
from .data.discovery import Sources, discover
from .data.preparation import Preparation, cache_folder, check_block_size
from .data.rows import IDS
from .data.workload import data_seed, survey
from .errors import UserError
from .model import fingerprint, loading, lora
from .model import tokenizer as tokenizers
from .model.anatomy import language_model, parameter_count
from .model.skeleton import empty_model
from .optim import rounding
from .optim.rehearsal import Rehearsal
from .speed.parts import fp8

_LOADING_KEYS = ("config_overrides", "dtype", "attn_implementation", "from_flax", "train_tokenizer_vocab_size")
_TOKENIZER_SAMPLE = 500_000_000  # characters
_LOADED_WHOLE = 1e9  # parameters; under ZeRO-3 a larger model is partitioned as it loads


@dataclass
class Objects:
    """What Python passed in place of names."""

    model: Any = None
    tokenizer: Any = None
    train_dataset: Any = None
    eval_dataset: Any = None
    callbacks: Sequence[Any] = ()

    def stand_for(self) -> list[str]:
        keys = {
            "model_name_or_path": self.model,
            "train_file": self.train_dataset,
            "validation_file": self.eval_dataset,
        }
        return [key for key, value in keys.items() if value is not None]


class Job:
    def __init__(self, settings: Settings, objects: Objects | None = None) -> None:
        self.settings, self.objects = settings, objects or Objects()
        console.forget_notes()
        console.quiet_libraries(settings.get("log_level"))
        for notice in settings.notices:
            console.note(notice)
        if self.objects.model is not None and (loaded := [key for key in _LOADING_KEYS if key in settings.given]):
            raise UserError(f"{loaded[0]} applies when a model is loaded, and this one is an object. Remove it.")
        self.options = settings.model
        self.adapter = None
        if base := lora.base_of(self.options.model_name_or_path):
            self.adapter = str(self.options.model_name_or_path)
            own = self.adapter if Path(self.adapter, "tokenizer_config.json").exists() else None
            self.options = dataclasses.replace(self.options, **base, tokenizer_name=self.options.tokenizer_name or own)
        self.args = args = self.arguments()
        ranks.set_timeout(args.ddp_timeout)
        if args.idle_gpus:
            console.note(
                f"using one of {args.idle_gpus + 1} GPUs. For all: torchrun --nproc_per_node gpu -m hf_clm.run …"
            )
        if args.fp16_unavailable:
            console.note("fp16 has no effect on a CPU, so the run computes in float32.")
        if _would_gain_from_fp16(args):
            console.note(
                f"{args.hardware.name} has no bfloat16, so the run computes in float32. --fp16 is much faster."
            )
        if args.fp8:
            fp8.check_device(args.hardware, args.fp8 == "emulate")

        self.config, sources = ranks.local_main_first(self._config_and_sources)
        self._sources = sources
        self.tokenizer = self._tokenizer(sources)
        rehearsal = self._rehearse_optimizer() if args.do_train else None
        self.data = ranks.local_main_first(lambda: self._data(sources))
        if len({disk.digest_of(theirs) for theirs in ranks.gather(self.data.identity)}) > 1:
            raise UserError("the training data or the tokenizer differs between the nodes. Give each the same files.")
        for warning in ledger.warnings(self.data.ledger):
            console.warn(warning)
        self._check_metrics()
        self._note_idle_keys(sources)
        self.work = survey(
            self.data.train if args.do_train else next(iter(self.data.evaluation.values())), args, bool(args.do_train)
        )
        if rehearsal is not None:
            rehearsal.check_schedule(self.work.steps)
        if self.work.order:
            ledger.add_epochs(self.data.ledger, self.work.order, self.work.steps)

    def arguments(self, **changes: Any) -> ClmTrainingArguments:
        given = self.settings.given
        if not given.get("do_train", not given.get("do_eval")) and (given.get("deepspeed") or given.get("fsdp")):
            console.note("evaluation alone needs no optimizer state to shard, so it runs without deepspeed and fsdp.")
            changes |= {"deepspeed": None, "fsdp": None, "fsdp_config": None}
        return self.settings.training_arguments(**changes)

    def fresh_arguments(self) -> ClmTrainingArguments:
        """A trainer changes its arguments, so each one gets its own."""
        return self.arguments(output_dir=str(self.folder))

    def _config_and_sources(self) -> tuple[Any, Sources]:
        objects, options = self.objects, self.options
        config = loading.load_config(options) if objects.model is None else language_model(objects.model).config
        check_block_size(self.settings.get("block_size"), config)
        hub = {"cache_dir": options.cache_dir, "token": options.token}
        if self.args.eval_declined and (self.settings.get("validation_file") or objects.eval_dataset is not None):
            console.note("the evaluation data is not used, since eval_strategy or do_eval turns evaluation off.")
        return config, discover(
            self.settings.data, hub, not self.args.eval_declined, objects.train_dataset, objects.eval_dataset
        )

    def _tokenizer(self, sources: Sources) -> Any:
        options, tokenizer = self.options, self.objects.tokenizer
        needed = sources.kinds() != {IDS} or bool(self.args.sample_prompts) or bool(options.chat_template)
        if options.train_tokenizer_vocab_size:
            tokenizer = tokenizers.from_bpe(ranks.together(lambda: self._trained_bpe(sources), here=ranks.is_main()))
        elif tokenizer is None:
            if self.objects.model is not None:
                options = dataclasses.replace(options, model_name_or_path=self.config.name_or_path or None)
            tokenizer = ranks.local_main_first(lambda: tokenizers.load_tokenizer(options, needed))
        if options.chat_template:
            tokenizers.set_chat_template(tokenizer, options.chat_template)
        # A tokenizer that merely lies beside the model must not change it.
        self.fitted_to = tokenizer if needed or options.tokenizer_name or self.objects.tokenizer else None
        if self.objects.model is None:
            loading.fit_to_tokenizer(self.config, self.fitted_to, options)
        return tokenizer

    def _trained_bpe(self, sources: Sources) -> str:
        size, readable = (
            self.options.train_tokenizer_vocab_size or 0,
            [s for s in sources.train if s.reading.kind != IDS],
        )
        if not readable:
            raise UserError("train_tokenizer_vocab_size needs text, and the training data holds input_ids. Remove it.")
        key = disk.digest_of(
            [size, [(source.reading, [file.glance() for file in source.inputs]) for source in readable]]
        )
        cached = cache_folder(self.options.cache_dir) / "tokenizers" / f"{key}.json"
        if cached.exists() and not self.settings.get("overwrite_cache"):
            return cached.read_text(encoding="utf-8")
        console.say(f"Training a tokenizer of {size:,} tokens.")
        rules = tokenizers.train_bpe(
            (text for s in readable for text in s.texts(_TOKENIZER_SAMPLE // len(readable))), size
        )
        with contextlib.suppress(OSError):  # the token store reports a cache that cannot be written
            cached.parent.mkdir(parents=True, exist_ok=True)
            disk.write_text(cached, rules)
        return rules

    def _data(self, sources: Sources) -> Any:
        args, options = self.args, self.settings.data
        vocabulary = max(self.config.get_text_config().vocab_size, len(self.fitted_to or ()))
        overwrite = options.overwrite_cache and ranks.is_local_main()
        cache = cache_folder(self.options.cache_dir)
        preparation = Preparation(options, self.tokenizer, self.config, vocabulary, cache, overwrite, args.disable_tqdm)
        seed = None if args.train_sampling_strategy == "sequential" else data_seed(args)
        return preparation.prepare(sources, bool(args.do_train), args.eval_asked, args.eval_declined, seed)

    def _rehearse_optimizer(self) -> Rehearsal:
        args, given = self.args, self.objects.model
        needs_layers = args.optim_target_modules or args.activation_checkpointing or args.fsdp
        layers = (self.skeleton if given is None else given) if needs_layers else None
        if layers is not None:
            loading.check_supports(layers, args)
        rehearsal = Rehearsal(args, self.settings.given, self.config, layers if args.optim_target_modules else None)
        rehearsal.check_settings()
        if not self.options.lora_r:  # adapters are float32
            rounding.warn(args, given, loading.weight_type(self.options, self.config))
        return rehearsal

    def _note_idle_keys(self, sources: Sources) -> None:
        inputs = [file for source in (*sources.train, *sources.evaluation) for file in source.inputs]
        name = self.options.model_name_or_path or self.options.config_name or self.options.tokenizer_name or "."
        for key, idle, why in (
            ("text_split", all(getattr(file, "format", "") != "text" for file in inputs), "no file is plain text"),
            ("max_eval_samples", not self.data.evaluation, "nothing is evaluated"),
            ("model_revision", Path(name).expanduser().exists(), "the model is not from the hub"),
        ):
            if idle and key in self.settings.given:
                console.note(f"{key} has no effect: {why}.")

    def _check_metrics(self) -> None:
        args = self.args
        if args.eval_metrics and not self.data.evaluation:
            raise UserError("eval_metrics is given, but nothing is evaluated. Give a validation_file, or remove it.")
        ranks.local_main_first(lambda: metrics.load_modules(args.eval_metrics or []))
        names = ["loss", "perplexity", "accuracy", *["bits_per_byte"] * (self.tokenizer is not None)]
        names += [f"{name}_{metric}" for name in self.data.evaluation if name for metric in names]
        wanted = str(args.metric_for_best_model or "loss").removeprefix("eval_")
        if wanted not in names and not args.eval_metrics:
            raise UserError(
                f"metric_for_best_model {args.metric_for_best_model!r} is never computed. "
                f"Choose from {', '.join(names)}."
            )

    @property
    def data_files(self) -> list[Path]:
        """Every local file that the run reads as data, for training or evaluation."""
        return list(dict.fromkeys(path for source in self._sources.inputs() for path in source.files()))

    @cached_property
    def identity(self) -> dict[str, Any]:
        weights = fingerprint.weights_digest(self.options, self.config, self.objects.model)
        if self.adapter:
            weights = disk.digest_of([weights, *map(disk.file_digest, sorted(Path(self.adapter).glob("adapter_*")))])
        model = {"base model": weights, "model config": fingerprint.config_settings(self.config)}
        settings = identity.of_settings(self.settings, self.args)
        return identity.as_json({**model, **self.data.identity, **settings, identity.STEPS: self.work.steps})

    @cached_property
    def folder(self) -> Path:
        root, name = self.settings.get("output_dir"), self.settings.get("run_name")
        if self.args.recipe == "trainer":
            return Path(root or "trainer_output").expanduser()
        if not root and not name:
            model = Path(self.options.model_name_or_path or self.config.name_or_path or self.config.model_type).name
            name = ranks.gather(
                f"{re.sub(r'[^A-Za-z0-9._-]+', '-', model) or 'model'}-{disk.digest_of(self.identity)[:8]}"
            )[0]
        return Path(root or "runs").expanduser() / (name or "")

    @cached_property
    def skeleton(self) -> Any:
        """The model without weights."""
        config = copy.deepcopy(self.config)
        config.get_text_config().vocab_size = max(config.get_text_config().vocab_size, len(self.fitted_to or ()))
        if self.options.attn_implementation:
            config = type(config).from_dict(config.to_dict(), attn_implementation=self.options.attn_implementation)
        model = empty_model(
            config, loading.weight_type(self.options, config), trust_remote_code=self.options.trust_remote_code
        )
        return lora.add_adapters(model, self.options, 0, empty=True) if self.options.lora_r else model

    def load_model(self) -> Any:
        model, args = self.objects.model, self.args
        if model is None:
            whole = args.backend != "ZeRO-3" or self.adapter or parameter_count(self.skeleton) < _LOADED_WHOLE
            with internals.zero_init_off() if whole else contextlib.nullcontext():
                model = ranks.together(lambda: loading.load_model(self.options, copy.deepcopy(self.config), args.seed))
            model.base_name = self.options.model_name_or_path
        with contextlib.nullcontext() if internals.is_partitioned(model) else internals.zero_init_off():
            loading.grow_embeddings(language_model(model), self.fitted_to, args.seed)
            if self.adapter:
                model = lora.with_adapter_merged(model, self.adapter)
            return lora.add_adapters(model, self.options, args.seed) if self.options.lora_r else model


def _would_gain_from_fp16(args: ClmTrainingArguments) -> bool:
    """It is never the default, since some models overflow in it."""
    device = args.hardware
    return bool(args.do_train) and args.compute_dtype is None and device.fp16_is_fast and not device.bf16
