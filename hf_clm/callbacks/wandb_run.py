"""One connection to wandb, which must never prompt, stall or stop a training run."""

import glob
import netrc
import os
import shlex
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, Literal
from weakref import WeakSet

from transformers import TrainingArguments

from hf_clm.callbacks.stop_signal import EXIT_STATUS
from hf_clm.checkpoints.output_dir import output_dir_of
from hf_clm.errors import first_line
from hf_clm.system import console
from hf_clm.system.metric_names import STEP

if TYPE_CHECKING:
    import wandb

_ANSWER_SECONDS = 3
_ONLINE_START_SECONDS = 8
_OFFLINE_START_SECONDS = 90
_FINISH_SECONDS = 10
_NO_ANSWER = "the server does not answer"

_Mode = Literal["online", "offline", "disabled", "shared"]

_our_runs: "WeakSet[wandb.Run]" = WeakSet()  # A trainer that has only evaluated leaves its run open.


class WandbRun:
    """Without a key or a responsive server it logs offline. After an error it does nothing."""

    def __init__(self) -> None:
        self.run: wandb.Run | None = None
        self.is_broken = False
        self.exit_code = 0  # An exception that ends the training run overrules it.
        self._is_borrowed = False  # The user opened it, and will finish it.
        self._next_row = 0

    def open(self, args: TrainingArguments, *, config: Mapping[str, object], run_id: str, next_row: int) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_SILENT", "true")
        with self._surviving_errors():
            import wandb

            self._next_row = next_row
            if wandb.run is None or wandb.run in _our_runs:
                self._is_borrowed = False
                self.run = _start(args, config, run_id)
                _our_runs.add(self.run)
                self.run.define_metric("*", step_metric=STEP)
                if self.run.offline:  # Online, the server knows where the count stands. Offline it would begin at 0.
                    self.run.log({}, step=next_row, commit=False)
            else:
                self._is_borrowed = True
                self.run = wandb.run
                self.run.config.setdefaults(dict(config))  # What the user or a sweep has set stays.
                for pattern in ("train/*", "eval/*"):
                    self.run.define_metric(pattern, step_metric=STEP)

    def log(self, row: Mapping[str, object]) -> None:
        if self.run is not None and not self.is_broken:
            with self._surviving_errors():
                self.run.log(dict(row))
                self._next_row += 1

    def next_row(self) -> int:
        """wandb's own step, which counts the calls of `log`. An offline run is asked, since a user may log too."""
        if self.run is not None and not self.is_broken and not self._is_borrowed:
            with self._surviving_errors():
                if self.run.offline:
                    self._next_row = self.run.step
        return self._next_row

    def summarize(self, values: Mapping[str, object]) -> None:
        if self.run is not None and not self.is_broken:
            with self._surviving_errors():
                self.run.summary.update(dict(values))

    def finish(self, error: BaseException | None = None) -> None:
        """`error` is the exception that ends the training run, if one does."""
        run = self.run
        self.run = None
        if run is None or self._is_borrowed:
            return
        exit_code = self._exit_code_after(error)
        is_offline = run.offline
        sync_command = _sync_command(run)
        try:
            if exit_code == EXIT_STATUS["SIGTERM"]:
                run.mark_preempting()
            run.finish(exit_code=exit_code)
        except Exception:  # It has timed out, or its service has died.
            console.warn(f"wandb did not finish uploading. To send the rest: {sync_command}")
        else:
            if is_offline:
                console.say(f"wandb logged offline. To upload: {sync_command}")

    def _exit_code_after(self, error: BaseException | None) -> int:
        if error is None:
            return self.exit_code
        if isinstance(error, KeyboardInterrupt):
            return EXIT_STATUS["SIGINT"]
        return 1

    @contextmanager
    def _surviving_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Whatever goes wrong with a tracker, training goes on.
            self.is_broken = True
            console.warn(f"wandb failed, and is off from here: {first_line(error)}. metrics.jsonl has every metric.")


def _sync_command(run: "wandb.Run") -> str:
    folders = [Path(run.dir).parent]
    if run.offline:  # Each start of a resumed run has a folder of its own.
        files = folders[0].parent.glob(f"offline-run-*/run-{glob.escape(run.id)}.wandb")
        folders = sorted(file.parent for file in files) or folders
    return shlex.join(["wandb", "sync", *map(str, folders)])


def _start(args: TrainingArguments, config: Mapping[str, object], run_id: str) -> "wandb.Run":
    """In the mode that the user's environment asks for, but offline where online fails."""
    import wandb

    output_dir = os.path.abspath(output_dir_of(args))
    os.makedirs(output_dir, exist_ok=True)
    users_settings = wandb.setup().settings
    # `wandb.log` in a user's callback finds a run only if it was started in the default way. That way would return
    # or finish any other run that is open.
    is_only_run = wandb.setup().most_recent_active_run is None

    def start(mode: _Mode) -> "wandb.Run":
        settings = wandb.Settings(
            silent=True,
            console="off",
            x_disable_meta=True,  # The metadata holds the command line, and so any token on it.
            init_timeout=_ONLINE_START_SECONDS if mode == "online" else _OFFLINE_START_SECONDS,
            finish_timeout=_FINISH_SECONDS,
            finish_timeout_raises=True,
        )
        return wandb.init(
            project=args.project,
            name=os.environ.get("WANDB_NAME") or args.run_name or os.path.basename(output_dir),
            id=run_id,
            resume=users_settings.resume or "allow",  # Offline, this makes `wandb sync` append.
            config=dict(config),
            mode=mode,
            # wandb's service may have another working directory.
            dir=os.path.abspath(os.environ.get("WANDB_DIR", output_dir)),
            settings=settings,
            reinit="default" if is_only_run else "create_new",
        )

    # "dryrun" and "run" are older names of "offline" and "online".
    if users_settings.mode == "dryrun":
        return start("offline")
    if users_settings.mode != "online" and users_settings.mode != "run":
        return start(users_settings.mode)

    obstacle = _missing_key(users_settings) or _server_trouble(users_settings.base_url)
    if obstacle is None:
        try:
            run = start("online")
        except wandb.Error as error:
            obstacle = first_line(error)
            # The service still holds the run's id, so we need a new one, also where a parent process owns this one.
            wandb.teardown()
            os.environ.pop("WANDB_SERVICE", None)
        else:
            console.say(f"wandb: {run.url}")
            return run
    console.note(f"wandb logs offline: {obstacle}.")
    return start("offline")


def _missing_key(settings: "wandb.Settings") -> str | None:
    if settings.api_key or os.environ.get("WANDB_API_KEY") or settings.identity_token_file:
        return None
    if _netrc_has_login(host=urllib.parse.urlsplit(settings.base_url).netloc):
        return None
    return "there is no API key; `wandb login` sets one"


def _netrc_has_login(host: str) -> bool:
    try:
        return netrc.netrc(os.environ.get("NETRC")).authenticators(host) is not None
    except (OSError, netrc.NetrcParseError):
        return False


def _server_trouble(base_url: str) -> str | None:
    """wandb itself would retry for a minute and a half. We ask in a thread, since a name lookup obeys no timeout."""
    trouble: Future[str | None] = Future()
    Thread(target=lambda: trouble.set_result(_ask_server(base_url)), daemon=True).start()
    try:
        return trouble.result(_ANSWER_SECONDS)
    except TimeoutError:
        return _NO_ANSWER


def _ask_server(base_url: str) -> str | None:
    """What is wrong with the server, if anything. A refusal shows that it works, since we send no key."""
    try:
        request = urllib.request.Request(
            f"{base_url}/graphql", data=b'{"query":"{__typename}"}', headers={"Content-Type": "application/json"}
        )
        urllib.request.urlopen(request, timeout=_ANSWER_SECONDS).close()
    except urllib.error.HTTPError as error:
        if error.code >= 500:
            return f"the server answers {error.code}"
    except Exception:
        return _NO_ANSWER
    return None
