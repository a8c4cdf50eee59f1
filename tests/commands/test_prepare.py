"""hf-clm prepare --to, on one worker and on several."""

import errno
import gzip
import itertools
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import datasets
import pytest

import hf_clm
from hf_clm.cli import main
from hf_clm.data.prepared import finishing
from hf_clm.data.prepared.folder import CorpusFolder
from hf_clm.data.sharding import cutting, draft, tokenizing
from hf_clm.data.sharding.plan import Plan
from hf_clm.data.store.encoder import Encoder
from hf_clm.errors import UserError
from hf_clm.model.tokenizer import from_bpe, train_bpe
from tests import support
from tests.data.test_preparation import CHATS

pytest_plugins = ["tests.object_storage"]
UNIT_BYTES = 3000
# A worker in a process of its own, with the same small units.
WORKER = f"""
from hf_clm.cli import main
from hf_clm.data.sharding import cutting, tokenizing
cutting._SMALLEST_UNIT_BYTES = {UNIT_BYTES}
{{before}}
sys.exit(main(["prepare", *settings]))
"""


class Killed(BaseException):
    pass


def texts(count, seed=0):
    return [{"text": text} for text in support.texts(count, seed)]


@pytest.fixture(autouse=True)
def _config(text_base, monkeypatch):
    monkeypatch.setattr(cutting, "_SMALLEST_UNIT_BYTES", UNIT_BYTES)
    support.write_jsonl("data/large.jsonl", texts(110))
    for number in range(3):
        support.write_jsonl(f"data/small/{number}.jsonl", texts(2, seed=number + 1))
    support.write_jsonl("held.jsonl", texts(4, seed=9))
    settings = {"model_name_or_path": text_base, "train_file": "data", "validation_file": "held.jsonl"}
    Path("run.json").write_text(json.dumps({**settings, "cache_dir": "cache", "disable_tqdm": True}))


@pytest.fixture
def prepare(capsys):
    def run(flags="", to="corpus", status=0, config="run.json"):
        """Returns what it printed."""
        capsys.readouterr()
        returned = main(["prepare", *config.split(), "--to", to, *shlex.split(flags)])
        printed = "".join(capsys.readouterr())
        assert returned == status, printed
        return printed

    return run


@pytest.fixture
def alone(prepare):
    """The files of the corpus, as one worker makes it."""
    prepare(to="alone")
    return files("alone")


def files(folder):
    """With its subfolders, so that an empty one that is left over shows."""
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def unit_stamps(folder="corpus"):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path(folder).glob("units/*/*")}


def raise_killed(*_, **__):
    raise Killed


def test_the_corpus_is_the_same_for_any_number_of_workers(prepare, alone):
    assert len(unit_stamps("alone")) >= 8
    assert "shards 0-1,3 of 4 are missing" in prepare("--shard 2/4")
    assert "shards 1,3 of 4 are missing" in prepare("--shard 0/4")
    printed = prepare("--shard 3/4")
    assert "shard 1 of 4 is missing" in printed and "Prepared" not in printed
    assert main(shlex.split(printed.partition("run: hf-clm ")[2])) == 0
    assert files("corpus") == alone


def test_it_trains_as_its_sources_do_and_has_their_ledger(prepare):
    lines = Path("data/large.jsonl").read_text().splitlines(keepends=True)
    Path("data/large.jsonl").write_text("".join([*lines[:90], "cut off\n", "\n", '{"text": ""}\n', *lines[90:]]))
    assert "data/large.jsonl, line 91: invalid JSON" in prepare("--shard 1/2", status=2)
    prepare("--shard 1/2 --skip_bad_rows")
    assert "line 91: invalid JSON" in prepare("--shard 0/2", status=2)
    assert "skipped 1 bad row. The first: data/large.jsonl, line 91" in prepare("--shard 0/2 --skip_bad_rows")
    common = {"block_size": 32, "max_steps": 2, "use_cpu": True, "skip_bad_rows": True}
    hf_clm.train("run.json", output_dir="from-sources", **common)
    hf_clm.train("run.json", output_dir="from-corpus", train_file="corpus", **common)
    assert support.distance("from-sources", "from-corpus") == 0
    ours, wanted = (support.read(folder, "ledger.json")["train"] for folder in ("corpus", "from-sources"))
    for key in ("documents", "tokens", "skipped_by_reason", "first_bad_rows"):
        assert ours[key] == wanted[key]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("rows", [CHATS * 40, support.id_rows(150)], ids=["chats", "ids"])
def test_rows_of_other_shapes_are_shared_too(prepare, rows):
    support.write_jsonl("rows.jsonl", rows)
    flags = "--train_file rows.jsonl --eval_strategy no"
    if rows[0] in CHATS:
        flags += " --chat_template chatml --assistant_only_loss"
    prepare(flags, to="alone")
    for shard in range(2):
        assert "tokens in" in prepare(f"{flags} --shard {shard}/2")
    assert files("corpus") == files("alone")


def test_a_mixture_is_shared_and_must_keep_its_weights(prepare, text_base):
    def with_weights(*weights):
        paths = ("data/small", "data/large.jsonl")
        mixture = [{"path": path, "weight": weight} for path, weight in zip(paths, weights, strict=True)]
        Path("run.json").write_text(json.dumps({"model_name_or_path": text_base, "train_file": mixture}))

    with_weights(1, 3)
    prepare(to="alone")
    prepare("--shard 0/2")
    with_weights(1, 4)
    assert re.search(r"weight was 3\S* for data/large.jsonl, and is 4", prepare("--shard 1/2", status=2))
    with_weights(1, 3)
    prepare("--shard 1/2")
    assert files("corpus") == files("alone")


def test_a_branchs_corpus_has_the_tokenizer_that_its_trunk_trained(prepare, text_base):
    flags = "--train_file held.jsonl --train_tokenizer_vocab_size 300 --branch_from"
    assert "none can be read in data" in prepare(f"{flags} data", config="", status=2)
    prepare(f"{flags} {text_base}", config="")
    ours, trunks = (support.read(folder, "tokenizer.json")["model"] for folder in ("corpus/tokenizer", text_base))
    assert ours == trunks


def test_a_named_data_set_is_shared_and_must_keep_its_rows(prepare, text_base):
    flags = f"--model_name_or_path {text_base} --dataset_name saved --shard"
    datasets.Dataset.from_list([{"text": f"cat {row}"} for row in range(2500)]).save_to_disk("saved")
    assert "shard 1 of 2 is missing" in prepare(f"{flags} 0/2", config="")
    datasets.Dataset.from_list([{"text": f"dog {row}"} for row in range(2500)]).save_to_disk("other")
    assert "had other rows" in prepare(f"{flags} 1/2 --dataset_name other", config="", status=2)
    assert "in 2,500 documents" in prepare(f"{flags} 1/2", config="")


def test_training_on_an_incomplete_corpus_names_the_shards_and_the_command(prepare, monkeypatch):
    prepare("--shard 1/3 --token hf_secret --learning_rate 0.1 --text_column text")
    assert not any(b"hf_secret" in content for content in files("corpus").values() if content)
    command = "hf-clm prepare run.json --text_column text --to corpus --shard I/3"
    with pytest.raises(UserError, match=f"corpus is incomplete.* shards 0,2 of 3 are missing.* run: {command}$"):
        hf_clm.train("run.json", train_file="corpus")
    started_in = Path.cwd()
    monkeypatch.chdir("data")
    with pytest.raises(UserError, match=re.escape(f"run: cd {started_in} && {command}")):
        hf_clm.train("../run.json", train_file="../corpus", validation_file=None)


def test_another_number_of_shards_continues_and_a_finished_corpus_stays_as_it_is(prepare, alone):
    prepare("--shard 1/3")
    before = unit_stamps()
    assert "from before" in prepare("--shard 0/2")
    prepare("--shard 1/2")
    assert before.items() < unit_stamps().items() and files("corpus") == alone
    finished = support.contents("corpus")
    assert "nothing to do" in prepare("--shard 0/1000") and "done already" in prepare("--shard 0/2")
    assert "Prepared" in prepare() and support.contents("corpus") == finished


def test_a_lost_file_or_a_damaged_unit_is_made_again(prepare, alone):
    prepare("--shard 0/2")
    first, second, *_ = sorted(Path("corpus").glob("units/*/*"))
    for unit in (first, second):
        unit.write_bytes(unit.read_bytes()[:-9])
    assert "000001.unit" in prepare("--shard 1/2")
    assert files("corpus") == alone
    for name in ("units/000/000001.unit", "sources/train/bounds.bin", "tokenizer/tokenizer.json", "hf-clm-plan.json"):
        Path("corpus", name).unlink()
        assert "other settings or files" in prepare("--train_file data/small", status=2)
        prepare()
        assert files("corpus") == alone


def test_any_worker_finishes_what_the_last_one_could_not(prepare, alone, monkeypatch):
    prepare("--shard 0/2")
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(finishing.manifests, "write", raise_killed)
        prepare("--shard 1/2")
    with pytest.raises(UserError, match=r"no shard is missing.* Run: hf-clm prepare run.json --to corpus$"):
        hf_clm.train("run.json", train_file="corpus")
    prepare("--shard 0/2")
    assert files("corpus") == alone


@pytest.mark.slow
def test_a_killed_worker_loses_one_unit_and_leaves_nothing(prepare, alone):
    before = """
finish = tokenizing.UnitWriter.finish
def finish_or_die(writer, notes):
    if os.path.exists("corpus/units/000/000002.unit"):
        os.kill(os.getpid(), signal.SIGKILL)
    finish(writer, notes)
tokenizing.UnitWriter.finish = finish_or_die"""
    worker = support.script(WORKER.format(before=before))
    support.forked(["run.json", "--to", "corpus"], target=worker, status=-signal.SIGKILL)
    written = unit_stamps()
    assert len(written) == 3 and list(Path("corpus/_partial").iterdir())
    prepare()
    assert written.items() < unit_stamps().items() and files("corpus") == alone


@pytest.mark.slow
def test_the_same_worker_may_run_several_times_at_once(alone):
    before = "os.environ.update(RANK='0', WORLD_SIZE='1')"
    support.forked(["run.json", "--to", "corpus"], processes=3, target=support.script(WORKER.format(before=before)))
    assert files("corpus") == alone


def test_a_worker_that_another_overtakes_and_finishes_before_ends_well(prepare, alone, monkeypatch):
    add = tokenizing.UnitWriter.add
    finished = {}

    def after_the_other(writer, documents):
        monkeypatch.setattr(tokenizing.UnitWriter, "add", add)
        prepare()
        finished.update(unit_stamps())
        add(writer, documents)

    monkeypatch.setattr(tokenizing.UnitWriter, "add", after_the_other)
    assert "Prepared" in prepare()
    assert files("corpus") == alone and unit_stamps() == finished


@pytest.mark.slow_after_first
@pytest.mark.parametrize("stagings_before", [0, 1, 3, 18])
def test_a_worker_whose_staging_folder_is_removed_by_the_finisher_ends_well(
    prepare, alone, monkeypatch, stagings_before
):
    """They are those of the plan, the command, a unit, and a file of the finishing."""
    staging = CorpusFolder.staging
    counter = itertools.count()

    def overtaken(folder, scratch):
        if next(counter) < stagings_before:
            return staging(folder, scratch)
        monkeypatch.setattr(CorpusFolder, "staging", staging)
        prepare()
        raise FileExistsError(errno.EEXIST, "as mkdir raises for a folder that is removed at that moment")

    monkeypatch.setattr(CorpusFolder, "staging", overtaken)
    assert "Prepared" in prepare()
    assert CorpusFolder.staging is staging and files("corpus") == alone


@pytest.mark.slow
def test_the_ranks_of_torchrun_share_a_shard_without_meeting(prepare, alone):
    before = "torch.distributed.init_process_group = None"
    worker = support.script(WORKER.format(before=before))
    printed = support.forked(["run.json", "--to", "corpus", "--shard", "1/2"], processes=2, target=worker)
    assert len(re.findall(r"shard 1 of 2, rank \d of 2: [\d,]+ tokens", printed)) == 2
    assert "shard 0 of 2 is missing" in printed
    prepare("--shard 0/2")
    assert files("corpus") == alone


@pytest.mark.slow
def test_it_runs_under_the_real_torchrun():
    printed = support.finish([*support.torchrun(2), "-m", "hf_clm", "prepare", "run.json", "--to", "corpus"])
    assert "rank 0 of 2" in printed and "rank 1 of 2" in printed and "116 documents" in printed


def test_a_node_keeps_its_torchrun_alive_until_the_others_are_done(prepare, alone, monkeypatch):
    def other_node(_seconds):
        with monkeypatch.context() as patch:
            patch.setenv("RANK", "1")
            patch.setenv("WORLD_SIZE", "2")
            prepare()
        pauses.append(_seconds)

    pauses = []
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "a"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(draft, "sleep", other_node)
    assert "Prepared" in prepare()
    assert len(pauses) == 1 and files("corpus") == alone


@pytest.mark.parametrize(
    ("environment", "flags", "threads"),
    [
        ({}, "", 16),
        ({"SLURM_CPUS_PER_TASK": "6"}, "", 6),
        ({"SLURM_CPUS_PER_TASK": "6", "WORLD_SIZE": "4", "RANK": "3", "LOCAL_WORLD_SIZE": "2"}, "", 3),
        ({"SLURM_CPUS_ON_NODE": "2"}, "--preprocessing_num_workers 5", 5),
    ],
)
@pytest.mark.slow_after_first
def test_a_worker_keeps_to_its_share_of_the_cores(prepare, monkeypatch, environment, flags, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    seen = set()
    encode_all = Encoder.encode_all
    monkeypatch.setattr(Encoder, "encode_all", lambda self, chunks: seen.add(self.threads) or encode_all(self, chunks))
    before = dict(os.environ)
    prepare(flags)
    assert seen == {threads} and before.items() <= os.environ.items() and "RAYON_NUM_THREADS" not in os.environ


def test_workers_may_start_anywhere_and_read_copies(prepare, alone, monkeypatch):
    prepare("--shard 0/2")
    shutil.copytree("data", "mount/other-name", copy_function=shutil.copy)
    monkeypatch.chdir("mount")
    flags = f"--train_file {Path.cwd()}/other-name --validation_file ../held.jsonl --shard 1/2"
    prepare(flags, to="../corpus", config="../run.json")
    assert files("../corpus") == alone


def edit_one_word_far_in():
    content = bytearray(Path("data/large.jsonl").read_bytes())
    at = content.index(b"cat", 2 * UNIT_BYTES)
    content[at : at + 3] = b"dog"
    Path("data/large.jsonl").write_bytes(content)


def put_an_older_file_in_its_place():
    Path("data/large.jsonl").write_bytes(Path("data/large.jsonl").read_bytes().replace(b"cat", b"dog"))
    os.utime("data/large.jsonl", (1, 1))


def save_another_tokenizer():
    from_bpe(train_bpe(support.texts(50, seed=5), 280)).save_pretrained("other")


@pytest.mark.parametrize(
    ("change", "flags", "difference"),
    [
        (edit_one_word_far_in, "", "data/large.jsonl has changed since it was tokenized"),
        (put_an_older_file_in_its_place, "", "data/large.jsonl has changed since it was tokenized"),
        (lambda: support.write_jsonl("data/a.jsonl", texts(1)), "", "data/a.jsonl is not among its files"),
        (lambda: os.remove("data/small/1.jsonl"), "", "it has data/small/1.jsonl, which this command lacks"),
        (lambda: support.write_jsonl("held.jsonl", texts(5)), "", r"held.jsonl had \S+ bytes, and has \S+ now"),
        (save_another_tokenizer, "--tokenizer_name other", "it has another tokenizer"),
        (None, "--text_split line", 'text_split was null for data, and is "line" now'),
        (None, "--eval_strategy no", "it has 1 evaluation set, and this command has 0"),
    ],
)
@pytest.mark.slow_after_first
def test_a_worker_with_other_files_or_settings_is_refused(prepare, change, flags, difference):
    prepare("--shard 0/2")
    before = files("corpus")
    if change:
        change()
    printed = prepare(f"{flags} --shard 1/2", status=2)
    assert re.search(f"corpus was begun with other settings or files: {difference}", printed)
    assert files("corpus") == before


def test_a_finished_corpus_does_not_pass_for_that_of_edited_files(prepare):
    prepare()
    edit_one_word_far_in()
    assert "data/large.jsonl has changed" in prepare(status=2)


def test_of_two_different_workers_that_start_at_once_one_is_refused(prepare, alone, monkeypatch):
    publish = Plan.publish

    def after_the_other(plan, folder):
        monkeypatch.setattr(Plan, "publish", publish)
        prepare()
        return publish(plan, folder)

    monkeypatch.setattr(Plan, "publish", after_the_other)
    assert "begun with other settings or files" in prepare("--train_file data/small", status=2)
    assert alone.items() <= files("corpus").items()


def test_all_workers_use_the_tokenizer_that_the_first_trained(prepare, monkeypatch):
    """Here each training gives another, and the second worker has trained its own when it sees the first's."""
    trained = []

    def train_differently(_texts, size):
        trained.append(train_bpe(support.texts(30, seed=len(trained)), size))
        own = trained[-1]
        if len(trained) == 1:
            prepare(f"{flags} --shard 0/3 --cache_dir first", config="")
        return own

    monkeypatch.setattr("hf_clm.job.tokenizer.train_bpe", train_differently)
    flags = "--train_file data --train_tokenizer_vocab_size 280"
    prepare(f"{flags} --shard 1/3 --cache_dir second", config="")
    assert "Prepared" in prepare(f"{flags} --shard 2/3 --cache_dir third", config="")
    vocabularies = [json.loads(tokenizer)["model"]["vocab"] for tokenizer in trained]
    assert len(trained) == 2 and vocabularies[0] != vocabularies[1]
    assert support.read("corpus/tokenizer", "tokenizer.json")["model"]["vocab"] == vocabularies[1]
    assert "was 280 for data, and is 290" in prepare(f"{flags} --train_tokenizer_vocab_size 290", config="", status=2)


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's count of the bytes read")
def test_a_worker_reads_little_more_than_its_share(prepare, monkeypatch):
    def bytes_read():
        return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])

    monkeypatch.setattr(cutting, "_SMALLEST_UNIT_BYTES", 500_000)
    rows = [{"text": "the cat", "ignored": "a" * 10_000}] * 1000
    support.write_jsonl("data/large.jsonl", rows * 2)
    for number in range(100):
        support.write_jsonl(f"data/small/{number}.jsonl", rows[:20])
    prepare("--shard 0/20")
    for shard in (9, 19):
        before = bytes_read()
        prepare(f"--shard {shard}/20")
        assert 2e6 < bytes_read() - before < 10e6  # of 40 MB


def test_the_config_need_not_be_one_that_trains(prepare, alone, text_base):
    Path("zero.json").write_text(json.dumps(support.zero(3)))
    prepare("--global_batch_size 99991 --deepspeed zero.json --tf32 --load_best_model_at_end --output_dir never")
    assert files("corpus") == alone and not Path("never").exists()
    prepare(f"--tokenizer_name {text_base} --train_file data --validation_file held.jsonl", to="bare", config="")
    assert files("bare") == alone
    assert "no tokenizer is given" in prepare("--train_file data", config="", status=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--to corpus --shard 4/4", "I counts from 0, so it runs from 0/4 to 3/4"),
        *[(f"--to corpus --shard={text}", "must be I/N") for text in ("1", "/4", "-1/4", "0/0", "a/b", "1.5/2", "")],
        ("--shard 0/2", "--shard needs --to"),
        ("--to ''", "--to is empty"),
        ("--to held.jsonl", "held.jsonl is not a folder"),
        ("--to held.jsonl/below", "cannot write the corpus held.jsonl/below"),
        ("--to ./data/", "is a source too"),
        ("--to corpus --streaming", "Pass --streaming false"),
    ],
)
def test_a_bad_command_is_refused(flags, message, capsys):
    assert main(["prepare", "run.json", *shlex.split(flags)]) == 2
    assert message in capsys.readouterr().err and not Path("corpus").exists()


@pytest.mark.parametrize("name", ["ledger.json", "units/mine.txt", "_partial/mine.txt", "_progress/mine.txt"])
@pytest.mark.slow_after_first
def test_a_users_file_is_never_replaced_or_removed(prepare, name):
    for path in (Path("corpus", name), Path("corpus/notes.txt")):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    before = files("corpus")
    assert f"corpus/{name} is in the way" in prepare(status=2) and files("corpus") == before
    shutil.move(Path("corpus", Path(name).parts[0]), "moved")
    prepare()
    assert Path("corpus/notes.txt").read_text() == "mine"


def test_it_never_advises_deleting_a_users_files_and_notes_a_limit_that_it_does_not_apply(capsys):
    command = ["prepare", "run.json", "--to", "data/small", "--train_file"]
    assert main([*command, "data/small/0.jsonl", "--max_train_samples", "1"]) == 0
    assert "max_train_samples has no effect" in "".join(capsys.readouterr())
    assert main([*command, "data/small/1.jsonl"]) == 2
    assert "delete only these in data/small: hf-clm-corpus.json, hf-clm-plan.json, ledger" in capsys.readouterr().err


def test_the_corpus_may_lie_among_its_sources(prepare):
    prepare("--shard 0/2", to="data/corpus")
    assert "in 116 documents" in prepare("--shard 1/2", to="data/corpus")
    assert "tokens already" in prepare("--train_file data/corpus", to="again", status=2)


def test_a_full_disk_is_named_and_the_work_goes_on_afterwards(prepare, alone, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "full")

    with monkeypatch.context() as patch:
        patch.setattr(tokenizing.UnitWriter, "add", no_room)
        assert "No space left on device. Free space" in prepare(status=1)
    assert not list(Path("corpus/_partial").iterdir())
    prepare()
    assert files("corpus") == alone


def test_a_source_whose_rows_are_all_skipped_is_refused(prepare):
    support.write_jsonl("held.jsonl", [{"text": ""}])
    assert "held.jsonl: the data set is empty: all its rows were skipped (1 empty)" in prepare(status=2)


@pytest.mark.parametrize("content", [b"", b"[]", b'{"format_version": 1}', b'{"format_version": 2}'])
@pytest.mark.slow_after_first
def test_a_damaged_or_later_plan_is_refused(prepare, content):
    CorpusFolder("corpus").write_bytes("hf-clm-plan.json", content)
    assert ("Upgrade hf-clm" if b"2" in content else "is damaged") in prepare(status=2)


@pytest.mark.slow
def test_workers_meet_at_a_url(prepare, alone, s3):
    left_by_a_kill = Path("cache/hf-clm/uploads-v1", "a" * 32)
    left_by_a_kill.mkdir(parents=True)
    s3.proxy.drop_every = 17
    assert "shard 0 of 2 is missing" in prepare("--shard 1/2", to=f"{s3.url}/corpus")
    assert f"delete {s3.url}/corpus." in prepare("--train_file held.jsonl", to=f"{s3.url}/corpus", status=2)
    prepare("--shard 0/2", to=f"{s3.url}/corpus")
    stored = {key.removeprefix("corpus/"): content for key, content in s3.objects("corpus/").items()}
    assert stored == {name: content for name, content in alone.items() if content is not False}
    assert not list(left_by_a_kill.parent.iterdir())


@pytest.mark.slow
def test_workers_share_files_at_a_url(prepare, alone, s3):
    Path("data/large.jsonl").write_bytes(gzip.compress(Path("data/large.jsonl").read_bytes()))
    flags = f"--train_file {s3.upload('data', 'data')}"
    prepare(f"{flags} --shard 0/2")
    prepare(f"{flags} --shard 1/2")
    assert files("corpus")["sources/train/checksums.bin"] == alone["sources/train/checksums.bin"]
    s3.put({"data/small/0.jsonl": Path("data/small/0.jsonl").read_bytes().replace(b"a", b"o")})
    assert "small/0.jsonl has changed" in prepare(flags, status=2)


def test_the_help_shows_the_flags_and_the_keys(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["prepare", "--help"])
    printed = capsys.readouterr().out
    assert "--to FOLDER" in printed and "--shard I/N" in printed and "--train_file" in printed


def test_the_slurm_example_makes_the_corpus(alone):
    page = (support.ROOT / "docs/preparing.md").read_text()
    (script,) = re.findall(r"^```bash\n(#!/bin/bash\n.*?)^```", page, re.MULTILINE | re.DOTALL)
    tasks = int(re.search(r"#SBATCH --array=0-(\d+)", script)[1]) + 1
    shutil.copy("run.json", "run.yaml")
    commands = []
    for task in range(tasks):
        # It is the task's only command, and is run here to save the imports.
        shown = f'hf-clm() {{ echo "$@"; }}\n{script}'
        commands.append(subprocess.check_output(["bash", "-c", shown], env={"SLURM_ARRAY_TASK_ID": str(task)}).split())
    work = [unit.work for unit in Plan.read(CorpusFolder("alone")).units]
    for command, share in zip(commands, draft.progress.shares(work, tasks), strict=True):
        if share:
            assert main([word.decode() for word in command]) == 0
    assert files("corpus") == alone
