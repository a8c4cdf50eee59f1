"""A prepared corpus gives what its sources give. The token store is the oracle."""

import pickle
from pathlib import Path

import datasets
import pytest

import hf_clm
from hf_clm.commands import inspect
from hf_clm.errors import UserError
from tests import support
from tests.data.prepared import corpora
from tests.data.prepared.corpora import facts_of, job_of, on_corpus, prepared

WAYS_TO_CUT = [
    {},
    {"packing": True, "isolate_documents": True, "block_size": 16},
    {"packing": False, "too_long": "truncate", "block_size": 8},
    {"packing": "whole", "validation_split_percentage": 20},
]
# Some end with the end-of-text token already, and those of one token have something to predict only with it.
IDS = [[5, 6, 0], [7], [], {"input_ids": [4, 5, 6], "labels": [-100, 5, -100]}, [0], *support.id_rows(25), [9]]
PROMPTS = [{"prompt": row["instruction"], "completion": row["output"]} for row in corpora.instructions(20)]
KINDS = {
    "ids": (IDS, {}),
    "text": ([{"body": text} for text in support.texts(20)], {"text_column": "body"}),
    "chats": (corpora.chats(20), {"chat_template": "chatml", "assistant_only_loss": True, "block_size": 64}),
    "prompts": (PROMPTS, {}),
    "instructions": (corpora.instructions(20), {"prompt_format": "{instruction}:"}),
}


@pytest.mark.slow_after_first
@pytest.mark.parametrize("kind", KINDS)
def test_any_way_of_cutting_gives_the_samples_and_identity_of_the_sources(run, kind):
    rows, options = KINDS[kind]
    run |= {"train_file": support.write_jsonl("rows.jsonl", rows)} | options
    prepared(run)
    for way in WAYS_TO_CUT:
        way = way if kind in ("ids", "text") else support.without(way, "block_size")
        assert facts_of(on_corpus(run | way)) == facts_of(run | way), way


def test_ids_that_were_prepared_for_packing_also_serve_without_it(run):
    run["train_file"] = support.write_jsonl("rows.jsonl", IDS)
    prepared(run | {"packing": True})
    assert facts_of(on_corpus(run)) == facts_of(run)
    corpus = job_of(on_corpus(run)).data.train.corpus
    expected = job_of(run).data.train.corpus
    assert corpus.read(1, corpus.tokens - 1).ids.tolist() == expected.read(1, corpus.tokens - 1).ids.tolist()
    tokens = range(corpus.tokens)
    assert [corpus.places.at(token) for token in tokens] == [expected.places.at(token) for token in tokens]


def test_ids_are_packed_only_with_the_end_token_that_they_got(run, base):
    run |= {"model_name_or_path": base, "train_file": support.write_jsonl("rows.jsonl", support.id_rows(20))}
    prepared(run | {"config_overrides": {"eos_token_id": 3}})
    other = on_corpus(run) | {"config_overrides": {"eos_token_id": 4}}
    assert job_of(other).data.train.corpus.documents == 20
    with pytest.raises(UserError, match=r"end with token 3.* is 4\. Set config_overrides: \{eos_token_id: 3\}"):
        job_of(other | {"packing": True})
    with pytest.raises(UserError, match=r"token id \d+, from rows.jsonl, line \d+, .* vocabulary of 9"):
        job_of(
            support.without(other, "model_name_or_path") | {"model_type": "gpt2", "config_overrides": "vocab_size=9"}
        )


@pytest.mark.slow
def test_a_document_of_several_fragments_and_its_held_out_tail(run):
    Path("book.txt").write_text("\n".join(support.texts(16_000)))
    run |= {"train_file": "book.txt", "block_size": 64, "validation_split_percentage": 1}
    prepared(run)
    ours, theirs = job_of(on_corpus(run)).data, job_of(run).data
    assert Path("book.txt").stat().st_size > 2 << 20
    assert ours.identity == theirs.identity
    assert corpora.samples_in(ours.eval_dataset) == corpora.samples_in(theirs.eval_dataset)


@pytest.fixture
def mixture(run):
    support.write_jsonl("more.jsonl", corpora.text_rows(12, seed=1))
    support.write_jsonl("held.jsonl", corpora.text_rows(3, seed=2))
    entries = [{"path": "texts.jsonl", "weight": 1, "name": "web"}, {"path": "more.jsonl", "weight": 3, "name": "code"}]
    settings = run | {"train_file": entries, "validation_file": {"a": "held.jsonl", "b": "more.jsonl"}}
    prepared(settings)
    return settings


def test_a_mixture_keeps_its_names_weights_and_evaluation_sets(mixture, capsys):
    assert facts_of(on_corpus(mixture)) == facts_of(mixture)
    assert "is not used" not in "".join(capsys.readouterr())
    assert not job_of(on_corpus(support.without(mixture, "validation_file"))).data.evaluation
    assert "the evaluation data in corpus is not used" in "".join(capsys.readouterr())


def test_evaluation_sets_are_known_by_their_names(mixture, run):
    swapped = on_corpus(mixture) | {"validation_file": {"b": "corpus"}}
    assert facts_of(swapped) == facts_of(mixture | {"validation_file": {"b": "more.jsonl"}})
    run["validation_file"] = {"only": "held.jsonl"}
    assert facts_of(on_corpus(run, prepared(run, to="other"))) == facts_of(run)


def test_one_source_of_a_mixture_can_be_chosen_or_mixed_again(mixture, run):
    assert facts_of(run | {"train_file": "corpus/sources/code"}) == facts_of(run | {"train_file": "more.jsonl"})
    Path("link").symlink_to("corpus/sources/code")
    assert job_of(run | {"train_file": "link"}).data.train.corpus.documents == 12
    chosen = [entry | {"path": f"corpus/sources/{entry['name']}", "weight": 2} for entry in mixture["train_file"]]
    chosen[1]["path"] = "more.jsonl"
    rows = [entry | {"weight": 2} for entry in mixture["train_file"]]
    assert facts_of(run | {"train_file": chosen}) == facts_of(run | {"train_file": rows})


def test_a_mixture_within_a_mixture_divides_its_weight(mixture, run):
    entries = [{"path": "corpus", "weight": 8, "name": "old"}, {"path": "held.jsonl", "weight": 1, "name": "new"}]
    data = job_of(run | {"train_file": entries}).data
    assert data.identity["train_file weights"] == [2, 6, 1]
    assert [source["name"] for source in data.ledger["train"]["sources"]] == ["old-web", "old-code", "new"]
    with pytest.raises(UserError, match="needs a weight as a whole"):
        job_of(run | {"train_file": [{"path": "corpus"}, {"path": "held.jsonl"}]})


def test_a_data_sets_own_validation_split_is_evaluated_on(run):
    splits = {"train_a": corpora.text_rows(20), "validation": corpora.text_rows(4, seed=1)}
    datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}).save_to_disk("set")
    run = support.without(run, "train_file") | {"dataset_train_split": "train_a", "do_eval": True, "do_train": True}
    prepared(run | {"dataset_name": "set"})
    assert facts_of(run | {"train_file": "corpus"}) == facts_of(run | {"dataset_name": "set"})


def test_several_corpora_are_read_as_one(run, capsys):
    support.write_jsonl("more.jsonl", corpora.text_rows(12, seed=1))
    prepared(run, to="corpora/a")
    prepared(run | {"train_file": "more.jsonl"}, to="corpora/b")
    expected = facts_of(run | {"train_file": ["texts.jsonl", "more.jsonl"]})
    assert facts_of(run | {"train_file": ["corpora/a", "corpora/b"]}) == expected
    Path("corpora/README.md").write_text("A corpus for each month.")
    assert facts_of(run | {"train_file": "corpora/*"}) == expected
    support.write_jsonl("corpora/rows.jsonl", corpora.text_rows(9))
    assert facts_of(run | {"train_file": "corpora/*/"}) == expected
    job_of(run | {"train_file": "corpora/*"})
    assert "leaves out the prepared corpus corpora/a" in capsys.readouterr().err
    Path("corpora/rows.jsonl").rename("corpora/a/rows.jsonl")
    (source,) = job_of(run | {"train_file": "corpora/a"}).data.ledger["train"]["sources"]
    assert list(source["left_out"]) == ["corpora/a/rows.jsonl"]
    with pytest.raises(UserError, match=r"corpora/a is a prepared corpus and more\.jsonl is not"):
        job_of(run | {"train_file": ["corpora/a", "more.jsonl"]})


def test_a_folder_or_glob_does_not_read_a_corpus_as_rows(run):
    support.write_jsonl("data/texts.jsonl", corpora.text_rows(9))
    prepared(run, to="data/corpus")
    for pattern in ("data", "data/**", "data/*", "data/**/*.json*"):
        assert job_of(run | {"train_file": pattern}).data.train.corpus.documents == 9


def test_a_spawned_worker_gets_no_tokens(run):
    run["train_file"] = support.write_jsonl("rows.jsonl", support.id_rows(3000))
    samples = job_of(on_corpus(run, prepared(run))).data.train
    expected = corpora.samples_in(samples)
    pickled = pickle.dumps(samples)
    assert len(pickled) < 8000  # The bounds alone take 24,000 bytes.
    assert corpora.samples_in(pickle.loads(pickled)) == expected


@pytest.mark.slow
def test_the_weights_and_exports_are_those_of_the_sources_after_these_are_gone(run, capsys):
    run |= {"train_file": support.write_jsonl("rows.jsonl", corpora.instructions(20)), "block_size": 64}
    made_with = {"prompt_format": "Q: {instruction}\nA:"}
    hf_clm.train(run | made_with)
    moved = corpora.moved_and_alone(prepared(run | made_with), "rows.jsonl", "cache")
    before = support.contents(moved)

    hf_clm.train(run | {"train_file": moved, "output_dir": "again"})
    assert support.distance("out", "again") == 0
    assert support.read("again", "generation_config.json") == support.read("out", "generation_config.json")
    assert support.contents(moved) == before
    assert not Path("cache/hf-clm/tokens-v1").exists()

    capsys.readouterr()
    assert inspect.command(["again", "--step", "1"]) == 0
    assert "rows.jsonl, line " in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("order", [("texts.jsonl", "corpus"), ("corpus", "texts.jsonl")])
def test_a_run_on_a_trained_tokenizer_resumes_on_the_other(run, order):
    tiny = {"n_layer": 1, "n_embd": 16, "n_head": 2}
    run = support.without(run, "model_name_or_path") | {"model_type": "gpt2", "config_overrides": tiny, "save_steps": 2}
    run |= {"train_tokenizer_vocab_size": 280, "add_tokens": ["<new>"]}
    prepared(run)
    hf_clm.train(run | {"train_file": order[0]})
    resumed = {"train_file": order[1], "resume_from_checkpoint": "out/checkpoint-2", "output_dir": "again"}
    hf_clm.train(run | resumed)
    assert support.distance("out", "again") == 0
    assert Path("again/tokenizer.json").read_text() == Path("out/tokenizer.json").read_text()


@pytest.mark.slow
def test_two_processes_resume_on_the_corpus(run):
    run |= {"max_steps": 4, "save_steps": 2, "packing": False, "validation_split_percentage": 10}
    prepared(run)
    support.forked(run, processes=2)
    resumed = {"output_dir": "again", "resume_from_checkpoint": "out/checkpoint-2", "dataloader_num_workers": 1}
    support.forked(on_corpus(run) | resumed, processes=2)
    assert support.distance("out", "again") == 0
