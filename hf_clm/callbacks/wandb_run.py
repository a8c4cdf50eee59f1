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

from transformers import TrainingArguments

from hf_clm.errors import first_line
from hf_clm.system import console
from hf_clm.system.metric_names import STEP

if TYPE_CHECKING:
    import wandb

_ANSWER_SECONDS, _START_SECONDS, _FINISH_SECONDS = 3, 8, 10
_Mode = Literal["online", "offline", "disabled", "shared"]
_PREEMPTED = 143  # the exit status after SIGTERM


class WandbRun:
    """Without a key or a responsive server it logs offline. After an error it does nothing."""

    def __init__(self) -> None:
        self.run: wandb.Run | None = None
        self.borrowed = False  # the user opened it, and will finish it
        self.broken = False
        self.next_row = 0  # wandb's own step, which counts the calls of `log`
        self.exit_code = 0  # unless an exception says otherwise

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever goes wrong with a tracker, training goes on
            self.broken = True
            console.warn(f"wandb failed, and is off from here: {first_line(error)}. metrics.jsonl has every metric.")

    def open(self, args: TrainingArguments, config: Mapping[str, object], run_id: str, next_row: int) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_SILENT", "true")
        with self._guarded():
            import wandb

            self.next_row, self.borrowed = next_row, wandb.run is not None
            if wandb.run is None:
                self.run = _start(args, config, run_id)
                self.run.define_metric("*", step_metric=STEP)
            else:
                self.run = wandb.run
                self.run.config.setdefaults(dict(config))  # what the user or a sweep has set stays
                for pattern in ("train/*", "eval/*"):
                    self.run.define_metric(pattern, step_metric=STEP)

    def log(self, row: Mapping[str, object]) -> None:
        if self.run is not None and not self.broken:
            with self._guarded():
                # Online, the server knows where the count stands. Offline it would begin again at 0.
                counted_here = not self.borrowed and self.run.offline
                self.run.log(dict(row), step=self.next_row if counted_here else None, commit=True)
                self.next_row += 1

    def summarize(self, values: Mapping[str, object]) -> None:
        if self.run is not None and not self.broken:
            with self._guarded():
                self.run.summary.update(dict(values))

    def finish(self, error: BaseException | None = None) -> None:
        """`error` is the exception that ends the training run, if one does."""
        run, self.run = self.run, None
        if run is None or self.borrowed:
            return
        exit_code = self.exit_code if error is None else 130 if isinstance(error, KeyboardInterrupt) else 1
        folder, offline = Path(run.dir).parent, run.offline
        # Each start of a resumed run has a folder of its own.
        files = folder.parent.glob(f"offline-run-*/run-{glob.escape(run.id)}.wandb")
        starts = sorted(file.parent for file in files) if offline else [folder]
        sync = shlex.join(["wandb", "sync", *map(str, starts or [folder])])
        try:
            if exit_code == _PREEMPTED:
                run.mark_preempting()
            run.finish(exit_code=exit_code)
        except Exception:  # a timeout, or a service that has died
            console.warn(f"wandb did not finish uploading. To send the rest: {sync}")
        else:
            if offline:
                console.say(f"wandb logged offline. To upload: {sync}")


def _start(args: TrainingArguments, config: Mapping[str, object], run_id: str) -> "wandb.Run":
    import wandb

    os.makedirs(args.output_dir, exist_ok=True)
    ambient = wandb.setup().settings

    def start(mode: _Mode) -> "wandb.Run":
        # Without metadata, since that holds the command line and so any token on it.
        settings = wandb.Settings(
            silent=True,
            console="off",
            x_disable_meta=True,
            init_timeout=_START_SECONDS if mode == "online" else 90,
            finish_timeout=_FINISH_SECONDS,
            finish_timeout_raises=True,
        )
        return wandb.init(
            project=args.project,
            name=os.environ.get("WANDB_NAME") or args.run_name or os.path.basename(os.path.abspath(args.output_dir)),
            id=run_id,
            resume=ambient.resume or "allow",  # offline too, where `wandb sync` then appends
            config=dict(config),
            mode=mode,
            dir=os.path.abspath(os.environ.get("WANDB_DIR", args.output_dir)),  # its service may have another cwd
            settings=settings,
            reinit="create_new",
        )

    if ambient.mode == "dryrun":  # this and "run" are older names
        return start("offline")
    if ambient.mode != "online" and ambient.mode != "run":
        return start(ambient.mode)
    reason = _missing_key(ambient) or _unresponsive(ambient.base_url)
    if reason is None:
        try:
            run = start("online")
        except wandb.Error as error:
            reason = first_line(error)
            # Its service still holds the run's id, so we need another, also where a parent process owns this one.
            wandb.teardown()
            os.environ.pop("WANDB_SERVICE", None)
        else:
            console.say(f"wandb: {run.url}")
            return run
    console.note(f"wandb logs offline: {reason}.")
    return start("offline")


def _missing_key(settings: "wandb.Settings") -> str | None:
    if settings.api_key or os.environ.get("WANDB_API_KEY") or settings.identity_token_file:
        return None
    try:
        if netrc.netrc(os.environ.get("NETRC")).authenticators(urllib.parse.urlsplit(settings.base_url).netloc):
            return None
    except (OSError, netrc.NetrcParseError):
        pass
    return "there is no API key; `wandb login` sets one"


def _unresponsive(base_url: str) -> str | None:
    """wandb itself would retry for a minute and a half."""
    answer: Future = Future()

    def ask() -> None:
        request = urllib.request.Request(
            f"{base_url}/graphql", b'{"query":"{__typename}"}', {"Content-Type": "application/json"}
        )
        try:
            urllib.request.urlopen(request, timeout=_ANSWER_SECONDS).close()
            answer.set_result(None)
        except urllib.error.HTTPError as error:
            answer.set_result(f"the server answers {error.code}" if error.code >= 500 else None)
        except Exception:
            answer.set_result("the server does not answer")

    Thread(target=ask, daemon=True).start()  # a name lookup obeys no timeout
    try:
        return answer.result(_ANSWER_SECONDS)
    except TimeoutError:
        return "the server does not answer"
