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

from transformers import PreTrainedConfig, PreTrainedModel

from hf_clm.checkpoints import earlier, identity
from hf_clm.config.settings import Settings
from hf_clm.config.training import ClmTrainingArguments
from hf_clm.data import ledger
from hf_clm.data.preparation import Preparation, cache_folder, check_block_size, check_cache_folder
from hf_clm.data.reading.discovery import Sources, as_inputs, discover
from hf_clm.data.reading.rows import IDS
from hf_clm.data.sampling.workload import data_seed, survey
from hf_clm.data.store import tokenizer_cache
from hf_clm.errors import UserError
from hf_clm.evaluation import metrics
from hf_clm.model import commits, downloads, fingerprint, loading, lora
from hf_clm.model import tokenizer as tokenizers
from hf_clm.model.anatomy import language_model, parameter_count
from hf_clm.model.origin import LoadedModel, ModelOrigin, remember_origin
from hf_clm.model.skeleton import empty_model
from hf_clm.optim import rounding
from hf_clm.optim.rehearsal import Rehearsal
from hf_clm.speed.parts import fp8
from hf_clm.system import console, disk, internals, ranks

_LOADING_KEYS = ("config_overrides", "dtype", "attn_implementation", "from_flax", "train_tokenizer_vocab_size")
_RUNS = Path("runs")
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

        ranks.together(lambda: check_cache_folder(self.options.cache_dir))
        self.commits: dict[str, str] = {}  # of what comes from the hub
        self._prepared_from: Sources | None = None
        self._asked, self._repositories = self.options, commits.repositories(self.options, settings.data)
        self._train_set, self._eval_set = as_inputs(self.objects.train_dataset), as_inputs(self.objects.eval_dataset)
        sources = self._settle()
        # These hold the recordings of data set objects, which take up disk space.
        del self._train_set, self._eval_set, self._prepared_from

        # Every local file that the run reads as data, for training or evaluation.
        self.data_files: list[Path] = sources.files()
        for warning in ledger.warnings(self.data.ledger):
            console.warn(warning)
        self._check_metrics()
        self._note_idle_keys(sources)
        if self._rehearsal is not None:
            self._rehearsal.check_schedule(self.work.steps)
        if self.work.order:
            ledger.add_epochs(self.data.ledger, self.work.order, self.work.steps)

    def _settle(self) -> Sources:
        """Load all but the weights: as a stored run began if this job continues one, and otherwise as things are."""
        newest = ranks.together(lambda: commits.resolve(self._repositories, self._asked), here=ranks.is_main())
        loaded: Sources | None = None
        for run in ranks.together(self._earlier_runs, here=ranks.is_main()):
            recorded = run.identity.get(identity.COMMITS, {})
            wanted = newest | {name: recorded[name] for name in map(str, self._repositories) if name in recorded}
            try:
                if loaded is None or wanted != self.commits:
                    loaded = None  # until all of it has loaded
                    loaded = self._load(wanted)
                if self._continues_with_its_config(run, loaded) or self._prepare_to_continue(run, loaded):
                    commits.announce(wanted, newest, recorded)
                    return loaded
            except UserError as error:
                if run.default_folder is not None:  # it may be another command's run
                    continue
                if wanted != newest:
                    raise UserError(f"{error} {commits.moved(wanted, newest)}") from error
                raise
        sources = loaded if loaded is not None and self.commits == newest else self._load(newest)
        for source in (*sources.train, *sources.evaluation):
            if source.undecided:
                raise UserError(source.undecided)
        self._prepare(sources)
        return sources

    def _earlier_runs(self) -> list[earlier.EarlierRun]:
        resume = self.args.resume_from_checkpoint
        if resume is False or not self.args.do_train:
            return []
        if isinstance(resume, str) and (found := earlier.in_checkpoint(Path(resume).expanduser())):
            return found
        if folder := self._named_folder():
            return earlier.in_folder(folder)
        return earlier.in_default_folders(_RUNS, identity.as_json(identity.of_settings(self.settings, self.args)))

    def _load(self, wanted: dict[str, str]) -> Sources:
        self.commits, self._prepared_from = wanted, None
        vars(self).pop("skeleton", None)  # it may be of another commit's config
        self.options = commits.pinned(self._asked, self._repositories, wanted)
        self.config, sources = ranks.local_main_first(self._config_and_sources)
        self.tokenizer = self._tokenizer(sources)
        self._rehearsal = self._rehearse_optimizer() if self.args.do_train else None
        self._preparation = self._new_preparation()
        self._preparation.read_objects(sources, bool(self.args.do_train))
        return sources

    def _continues_with_its_config(self, run: earlier.EarlierRun, sources: Sources) -> bool:
        """Some config_overrides once gave another config, and the run may have begun with that."""

        def differences(config: PreTrainedConfig) -> dict[str, str]:
            now = identity.as_json(fingerprint.config_settings(config))
            return identity.differences(run.identity.get("model config", {}), now)

        corrected = self.config
        if not self.options.config_overrides or not differences(corrected):
            return False
        try:
            former = loading.load_config(self.options, as_first_released=True)
        except Exception:  # no run can have begun with overrides that failed
            return False
        loading.fit_to_tokenizer(former, self.fitted_to, self.options)
        if differences(former):
            return False
        self._use_config(former)
        if not self._prepare_to_continue(run, sources):
            self._use_config(corrected)
            return False
        console.note(
            "the run continues with the config that it began with. One under another run_name would get another from "
            f"config_overrides: {'; '.join(differences(corrected).values())}."
        )
        return True

    def _use_config(self, config: PreTrainedConfig) -> None:
        self.config = config
        for name in ("identity", "folder", "skeleton"):
            vars(self).pop(name, None)

    def _prepare_to_continue(self, run: earlier.EarlierRun, sources: Sources) -> bool:
        """False if the run turns out to be another command's. In a named folder that is for the resume to refuse."""
        self._prepare(sources)
        undecided = [source.undecided for source in (*sources.train, *sources.evaluation) if source.undecided]
        if self._continues(run) or self._continues_as_first_released(run, sources):
            for advice in undecided:
                console.note(f"the run goes on reading all that it began with. {advice}")
            return True
        self._prepare(sources)
        return run.default_folder is None and not undecided

    def _continues(self, run: earlier.EarlierRun) -> bool:
        same_data = self.data.identity.get(identity.DATA) == run.identity.get(identity.DATA)
        return same_data and (run.default_folder is None or self.folder == run.default_folder)

    def _continues_as_first_released(self, run: earlier.EarlierRun, sources: Sources) -> bool:
        """Some sources once gave other tokens, and the run may have begun on those."""
        former = dataclasses.replace(sources, train=[source.as_first_released() for source in sources.train])
        if former == sources:
            return False
        # Tokenizing it all again is worth it only for a run that the user has pointed at.
        if run.default_folder is not None and not self.settings.get("streaming"):
            is_prepared = all(map(self._preparation.is_prepared, former.train))
            if not all(ranks.gather(is_prepared)):
                return False
        try:
            self._prepare(former)
        except UserError:  # no run can have begun on rows that were refused
            return False
        if not self._continues(run):
            return False
        console.note(
            "the run continues on the tokens that it began with. One under another run_name would get others from "
            f"{', '.join(source.label for source in sources.train)}."
        )
        return True

    def _prepare(self, sources: Sources) -> None:
        args = self.args
        if sources is self._prepared_from:
            return
        self._prepared_from = None
        for name in ("identity", "folder"):
            vars(self).pop(name, None)
        seed = None if args.train_sampling_strategy == "sequential" else data_seed(args)
        self.data = ranks.local_main_first(
            lambda: self._preparation.prepare(sources, bool(args.do_train), args.eval_asked, args.eval_declined, seed)
        )
        if len({disk.digest_of(theirs) for theirs in ranks.gather(self.data.identity)}) > 1:
            raise UserError("the training data or the tokenizer differs between the nodes. Give each the same files.")
        self.work = survey(
            self.data.train if args.do_train else next(iter(self.data.evaluation.values())), args, bool(args.do_train)
        )
        self._prepared_from = sources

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
        with downloads.naming_cache_errors(options.cache_dir):
            config = loading.load_config(options) if objects.model is None else language_model(objects.model).config
        check_block_size(self.settings.get("block_size"), config)
        hub = {"cache_dir": options.cache_dir, "token": options.token}
        dataset = next((str(repository) for repository in self._repositories if repository.kind == "dataset"), "")
        hub["revision"] = self.commits.get(dataset)
        if self.args.eval_declined and (self.settings.get("validation_file") or objects.eval_dataset is not None):
            console.note("the evaluation data is not used, since eval_strategy or do_eval turns evaluation off.")
        sources = discover(self.settings.data, hub, not self.args.eval_declined, self._train_set, self._eval_set)
        if sources.no_train_split and (self.args.do_train or not sources.evaluation):
            raise UserError(sources.no_train_split)
        return config, sources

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
        if not self.settings.get("overwrite_cache") and (rules := tokenizer_cache.read(cached)):
            return rules
        console.say(f"Training a tokenizer of {size:,} tokens.")
        rules = tokenizers.train_bpe(
            (text for s in readable for text in s.texts(_TOKENIZER_SAMPLE // len(readable))), size
        )
        tokenizer_cache.write(cached, rules)
        return rules

    def _new_preparation(self) -> Preparation:
        options = self.settings.data
        vocabulary = max(self.config.get_text_config().vocab_size, len(self.fitted_to or ()))
        overwrite = options.overwrite_cache and ranks.is_local_main()
        cache = cache_folder(self.options.cache_dir)
        return Preparation(options, self.tokenizer, self.config, vocabulary, cache, overwrite, self.args.disable_tqdm)

    def _rehearse_optimizer(self) -> Rehearsal:
        args, given = self.args, self.objects.model
        needs_layers = args.optim_target_modules or args.activation_checkpointing or args.fsdp
        layers = (self.skeleton if given is None else given) if needs_layers else None
        if layers is not None:
            wrapped = args.fsdp_config.get("transformer_layer_cls_to_wrap") if args.fsdp else None
            loading.check_supports(
                layers, activation_checkpointing=bool(args.activation_checkpointing), fsdp_layer_classes=wrapped or ()
            )
        rehearsal = Rehearsal(args, self.settings.given, self.config, layers if args.optim_target_modules else None)
        rehearsal.check_settings()
        if not self.options.lora_r:  # adapters are float32
            rounding.warn(args, given, loading.weight_type(self.options, self.config))
        return rehearsal

    def _note_idle_keys(self, sources: Sources) -> None:
        inputs = sources.inputs()
        name = self.options.model_name_or_path or self.options.config_name or self.options.tokenizer_name or "."
        for key, idle, why in (
            ("text_split", all(getattr(file, "format", "") != "text" for file in inputs), "no file is plain text"),
            ("max_eval_samples", not self.data.evaluation, "nothing is evaluated"),
            ("model_revision", Path(name).expanduser().exists(), "the model is not from the hub"),
            ("dataset_revision", all(r.kind != "dataset" for r in self._repositories), "no data set is from the hub"),
            ("dataset_test_split", not self.data.evaluation, "nothing is evaluated"),
        ):
            if idle and key in self.settings.given:
                console.note(f"{key} has no effect: {why}.")
        for repository in self._repositories:
            if str(repository) not in self.commits:
                console.note(f"the hub named no commit for the {repository}, so a change there would go unnoticed.")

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

    @cached_property
    def identity(self) -> dict[str, Any]:
        weights = fingerprint.weights_digest(self._asked, self.objects.model)
        if self.adapter:
            weights = disk.digest_of([weights, *map(disk.file_digest, sorted(Path(self.adapter).glob("adapter_*")))])
        model = {"base model": weights, "model config": fingerprint.config_settings(self.config)}
        settings = identity.of_settings(self.settings, self.args)
        pinned = {identity.COMMITS: self.commits} if self.commits else {}
        return identity.as_json({**model, **self.data.identity, **settings, identity.STEPS: self.work.steps, **pinned})

    @cached_property
    def folder(self) -> Path:
        if named := self._named_folder():
            return named
        model = Path(self.options.model_name_or_path or self.config.name_or_path or self.config.model_type).name
        name = f"{re.sub(r'[^A-Za-z0-9._-]+', '-', model) or 'model'}-{identity.digest(self.identity)}"
        return _RUNS / ranks.gather(name)[0]

    def _named_folder(self) -> Path | None:
        root, name = self.settings.get("output_dir"), self.settings.get("run_name")
        if self.args.recipe == "trainer":
            return Path(root or "trainer_output").expanduser()
        return Path(root or _RUNS).expanduser() / (name or "") if root or name else None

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

    def _load_weights(self) -> PreTrainedModel:
        with downloads.naming_cache_errors(self.options.cache_dir):
            return loading.load_model(self.options, copy.deepcopy(self.config), self.args.seed)

    def load_model(self) -> LoadedModel:
        model, args = self.objects.model, self.args
        if model is None:
            whole = args.backend != "ZeRO-3" or self.adapter or parameter_count(self.skeleton) < _LOADED_WHOLE
            with internals.zero_init_off() if whole else contextlib.nullcontext():
                model = ranks.together(self._load_weights)
            origin = dataclasses.replace(
                ModelOrigin.of(model), base_name=self.options.model_name_or_path, loaded_by_us=True
            )
        else:
            origin = ModelOrigin.of(model)
        with contextlib.nullcontext() if internals.is_partitioned(model) else internals.zero_init_off():
            if loading.grow_embeddings(language_model(model), self.fitted_to, args.seed):
                origin = dataclasses.replace(origin, embeddings_grown=True)
            if self.adapter:
                model, earlier_adapter = lora.with_adapter_merged(model, self.adapter)
                origin = dataclasses.replace(origin, earlier_adapter=earlier_adapter)
            if self.options.lora_r:
                model = lora.add_adapters(model, self.options, args.seed)
                if origin.earlier_adapter:
                    lora.note_large_adapters(origin.earlier_adapter)
        remember_origin(model, origin)
        return LoadedModel(model, origin)


def _would_gain_from_fp16(args: ClmTrainingArguments) -> bool:
    """It is never the default, since some models overflow in it."""
    device = args.hardware
    return bool(args.do_train) and args.compute_dtype is None and device.fp16_is_fast and not device.bf16
