"""The model and data options. Where transformers' run_clm.py has a name for one, it is used."""

from dataclasses import dataclass, field, replace
from typing import Literal

from hf_clm.config.option import option
from hf_clm.system.types import JsonObject

PEFTS_OWN_TARGETS = "peft-default"  # As lora_target_modules: the layers that peft picks for the architecture.
NO_LENGTH_LIMIT = 2**31


@dataclass
class ModelArguments:
    """Which model and tokenizer a run starts from, and how they are loaded."""

    model_name_or_path: str | None = option(None, "The model to start from: a hub name or a folder.")
    model_revision: str | None = option(None, "The branch, tag or commit of a hub model.")
    from_flax: bool = option(False, "Read flax_model.msgpack. For GPT-2, GPT-J, GPT-Neo and Llama.")
    config_name: str | None = option(
        None, "A hub name, folder or JSON file with the model's config. Alone, it starts a model from scratch."
    )
    model_type: str | None = option(None, "An architecture to start from scratch, such as llama or gpt2.")
    config_overrides: dict | str | None = option(
        None, 'Changes to the config, as a mapping or as "n_layer=2,n_embd=128".'
    )
    tokenizer_name: str | None = option(None, "A hub name or folder with the tokenizer. Default: the model's own.")
    use_fast_tokenizer: bool = option(True, "Ask transformers for the tokenizer's fast implementation.")
    train_tokenizer_vocab_size: int | None = option(
        None, "Train a byte-level BPE of this size on the corpus, for a model from scratch.", at_least=257
    )
    chat_template: str | None = option(None, "A Jinja file, or chatml, in place of the tokenizer's chat template.")
    lora_r: int | None = option(None, "Train LoRA adapters of this rank, and not the model's weights.", at_least=1)
    lora_alpha: float | None = option(None, "The adapters' scale is lora_alpha / lora_r. Default: 2 × lora_r.", above=0)
    lora_dropout: float = option(0.0, "Dropout on the adapters' input.", at_least=0, below=1)
    lora_target_modules: list[str] | None = option(
        None, "The layers to adapt, or peft-default for peft's choice. Default: all linear ones but the head."
    )
    trust_remote_code: bool = option(False, "Run the Python code that a model or tokenizer ships with.")
    token: str | None = option(None, "A hub token for private models and data. Never stored or printed.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] | None = option(
        None, "The type of the weights and exports; auto keeps the checkpoint's. Default: float32."
    )
    attn_implementation: str | None = option(None, "sdpa, eager, flex_attention, flash_attention_2, and so on.")
    cache_dir: str | None = option(None, "Where downloads and the token store go. Default: the Hugging Face cache.")
    use_dora: bool = option(False, "Train DoRA: LoRA that also learns each output's magnitude.")
    use_rslora: bool = option(False, "Scale the adapters by lora_alpha / √lora_r, which suits high ranks.")
    lora_modules_to_save: list[str] | None = option(None, "Modules to train in full beside the adapters.")
    peft_config: dict | str | None = option(
        None, "Any peft method, in place of lora_r: the keys of its config, or a JSON or YAML file with them."
    )
    adapter_name_or_path: str | None = option(
        None, "An adapter to go on training. Its base is model_name_or_path, or else the model that it names."
    )
    load_in_4bit: bool = option(False, "Hold the frozen linear layers in 4 bits under the adapters, as in QLoRA.")
    load_in_8bit: bool = option(False, "Hold the frozen linear layers in 8 bits under the adapters.")
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = option("nf4", "The 16 values that a 4-bit weight can take.")
    use_bnb_nested_quant: bool = option(False, "Quantize the 4-bit weights' scales too, which saves 0.4 bits a weight.")
    add_tokens: list[str] | None = option(None, "New tokens. Each starts as the mean of the pieces that it replaces.")
    eos_token: str | None = option(None, "The token that ends a document, in place of the tokenizer's.")
    freeze: list[str] | None = option(None, "Patterns for the names of parameters that are not trained.")
    chat_template_path: str | None = option(
        None, "A .jinja or .j2 file, or a model whose template, added tokens and end-of-text token are taken over."
    )
    pad_token: str | None = option(None, "The padding token of the exports. Training pads by length, and needs none.")
    lora_target_parameters: list[str] | None = option(None, "Parameters to adapt, such as stacked experts' weights.")
    router_aux_loss_coef: Literal["auto"] | float | None = option(
        None, "Add the experts' load-balancing loss with this weight. auto takes the config's.", at_least=0
    )

    @property
    def trains_adapters(self) -> bool:
        return bool(self.lora_r or self.peft_config or self.adapter_name_or_path)

    @property
    def quantizes(self) -> bool:
        return self.load_in_4bit or self.load_in_8bit

    def revision_of(self, name: str | None) -> str | None:
        """The revision at which to load the hub repository `name`.

        model_revision belongs to the model. Without a model to start from, it is the config's and the tokenizer's.
        """
        if self.model_name_or_path and name != self.model_name_or_path:
            return None
        return self.model_revision


@dataclass
class DataArguments:
    """Which data a run reads, and how its rows become samples."""

    train_file: str | list | None = option(
        None,
        'Training data: a file, folder, glob or URL, a list of them, or a list of {"path", "weight", "name"} to mix.',
    )
    validation_file: str | list | dict | None = option(
        None, "Evaluation data, as for train_file. A mapping of names to paths reports each set on its own."
    )
    dataset_name: str | None = option(None, "A data set for datasets.load_dataset, in place of train_file.")
    dataset_config_name: str | None = option(None, "The configuration of dataset_name.")
    validation_split: Literal["train", "validation", "test"] | None = option(
        None, "The split to evaluate on where the evaluation data has several. Default: validation, else test."
    )
    validation_split_percentage: float | None = option(
        None,
        "The share of documents to hold out. Default: 5 when evaluation is asked for without data, else none.",
        at_least=0,
        below=100,
    )
    text_column: str | None = option(None, "The column with the text. Default: input_ids, messages or text.")
    text_split: Literal["file", "paragraph", "line"] = option("file", "What a document is in a plain text file.")
    block_size: int | None = option(
        None,
        "Tokens in a sample. Default: min(1024, context) when packing, else the model's context.",
        at_least=2,
    )
    packing: bool | Literal["whole"] | None = option(
        None,
        "true joins documents into full blocks, and whole fills blocks with whole, isolated ones. "
        "Default: true for text rows.",
    )
    isolate_documents: bool = option(False, "No attention and no prediction across documents within a block.")
    assistant_only_loss: bool = option(
        False, "In a chat, train on the assistant's turns only. On for instruction rows."
    )
    skip_bad_rows: bool = option(False, "Skip and count rows that cannot be read, instead of stopping.")
    streaming: bool = option(False, "Read training data as it is needed. Needs max_steps or max_tokens.")
    shuffle_buffer: int = option(10_000, "How many samples streaming shuffles at a time.", at_least=1)
    max_train_samples: int | None = option(None, "Train on the first so many samples only.", at_least=1)
    max_eval_samples: int | None = option(None, "Evaluate on the first so many samples of each set.", at_least=1)
    preprocessing_num_workers: int | None = option(
        None, "Threads that parse and tokenize. Default: one for each core, up to 16.", at_least=1
    )
    overwrite_cache: bool = option(False, "Tokenize again, whatever the token store holds.")
    dataset_revision: str | None = option(None, "The branch, tag or commit of a hub data set.")
    dataset_train_split: str | None = option(
        None, "The split of a data set or folder to train on, or several joined by +. Default: train."
    )
    dataset_test_split: str | None = option(
        None, "The split to evaluate on, by any name, or several joined by +. In place of validation_split."
    )
    columns: dict | None = option(None, "Your names for the columns, as in {instruction: question, output: answer}.")
    prompt_format: str | None = option(
        None, "In place of a chat template, a prompt with columns as its fields, such as 'Q: {instruction}\\nA:'."
    )
    chat_template_kwargs: dict | None = option(None, "Variables for the chat template. A row's own come on top.")
    completion_only_loss: bool | None = option(
        None, "Train on a row's completion, and not on its prompt. Default: wherever rows have both."
    )
    too_long: Literal["split", "truncate", "drop"] | None = option(
        None, "What becomes of a row longer than block_size. Default: truncate prompts and instructions, else split."
    )
    max_length: int | None = option(
        None, "Truncate rows to this many tokens, or to the model's context if that is shorter.", at_least=2
    )
    datasets: list | None = option(
        None, "Data sets to join, each with a path and any of name, data_dir, data_files, split, columns and fraction."
    )
    test_split_size: float | None = option(None, "The share or number of rows of datasets to evaluate on.", above=0)
    token_dtype: Literal["uint8", "uint16", "int32", "uint32", "int64"] | None = option(
        None, "The type of the ids in token files that do not state it, such as nanoGPT's .bin."
    )
    remote_cache_gb: float = option(20.0, "The most that a node keeps on its disk of data from URLs, in GB.", above=0)

    def for_evaluation(self) -> "DataArguments":
        """The options by which evaluation data becomes samples."""
        return self


@dataclass
class ArgumentsWithEvalPacking(DataArguments):
    """Data arguments whose evaluation data is packed in another way than the training data."""

    changes_for_evaluation: JsonObject = field(default_factory=dict)

    def for_evaluation(self) -> DataArguments:
        return replace(self, **self.changes_for_evaluation)
