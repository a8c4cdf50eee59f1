"""Logging to wandb, which must never prompt, stall or stop a run."""

import netrc
import os
import shlex
import urllib.error
import urllib.parse
import urllib.request
import uuid
from collections.abc import Mapping
from concurrent.futures import Future
from threading import Thread
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from .. import console
from ..checkpoints.state import remembered
from ..config.args_file import plain
from ..config.registry import SECRETS
from ..errors import first_line
from ..metrics import STEP, public_names

_ANSWER_SECONDS, _START_SECONDS, _FINISH_SECONDS = 3, 8, 10


class WandbLoggingCallback(TrainerCallback):
    """Logs under our metric names. Without a key or a responsive server it logs offline, and a resume keeps the run."""

    def __init__(self, config: Mapping[str, Any] | None = None, run_id: str | None = None) -> None:
        self.config, self.run_id = config, run_id
        self.run: Any = None
        self.broken = False
        self.samples: list[list[Any]] = []

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if state.is_world_process_zero and self.run is None and not self.broken:
            self.run_id = remembered(state).setdefault(
                "wandb_id", os.environ.get("WANDB_RUN_ID") or self.run_id or uuid.uuid4().hex[:12]
            )
            self._guarded(self._start, args)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if record := public_names(kwargs["logs"], state.global_step):
            self.on_train_begin(args, state, control)
            if self.run is not None:
                self._guarded(self.run.log, {key: value for key, value in record.items() if value is not None})

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        new = [row for record in getattr(state, "samples", []) if (row := list(record.values())) not in self.samples]
        if new and self.run is not None:
            import wandb

            self.samples += new
            table = wandb.Table(columns=[STEP, "prompt", "text"], data=self.samples)
            self._guarded(self.run.log, {STEP: state.global_step, "samples": table})

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.on_evaluate(args, state, control)
        self.close()

    def close(self) -> None:
        run, self.run = self.run, None
        if run is None:
            return
        sync = f"wandb sync {shlex.quote(os.path.dirname(run.dir))}"
        offline = run.offline
        try:
            run.finish()
        except Exception:  # a timeout, or a service that has died
            console.warn(f"wandb did not finish uploading. To send the rest: {sync}")
        else:
            if offline:
                console.say(f"wandb logged offline. To upload: {sync}")

    def _guarded(self, action: Any, *arguments: Any) -> None:
        try:
            if not self.broken:
                action(*arguments)
        except Exception as error:  # whatever goes wrong with a tracker, training goes on
            self.broken = True
            console.warn(f"wandb failed, and is off from here: {first_line(error)}. metrics.jsonl has every metric.")

    def _start(self, args: TrainingArguments) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_SILENT", "true")
        import wandb

        config = self.config or {key: value for key, value in plain(args.to_dict()).items() if key not in SECRETS}
        os.makedirs(args.output_dir, exist_ok=True)
        ambient = wandb.setup().settings

        def start(mode: Any) -> Any:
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
                name=args.run_name or os.path.basename(os.path.abspath(args.output_dir)),
                id=self.run_id,
                resume="allow" if mode == "online" else None,
                config=dict(config),
                mode=mode,
                dir=os.environ.get("WANDB_DIR", args.output_dir),
                settings=settings,
                reinit="create_new",
            )

        mode = {"dryrun": "offline", "run": "online"}.get(ambient.mode, ambient.mode)
        reason = (_missing_key(ambient) or _unresponsive(ambient.base_url)) if mode == "online" else None
        if reason is None:
            try:
                self.run = start(mode)
            except wandb.Error as error:
                if mode != "online":
                    raise
                reason = first_line(error)
                # Its service still holds the run's id, so we need another, also where a parent process owns this one.
                wandb.teardown()
                os.environ.pop("WANDB_SERVICE", None)
        if reason is not None:
            console.note(f"wandb logs offline: {reason}.")
            self.run = start("offline")
        elif mode == "online":
            console.say(f"wandb: {self.run.url}")
        self.run.define_metric("*", step_metric=STEP)


def _missing_key(settings: Any) -> str | None:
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
