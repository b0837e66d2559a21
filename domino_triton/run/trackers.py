"""Sends a run's numbers to TensorBoard, Weights & Biases or MLflow, through their own clients."""

import importlib
import os
import secrets
import tomllib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from .settings import Settings

Log = Callable[[int, dict[str, float]], object]  # takes a step and its numbers
PROJECT = "domino-triton"
RUN_ID = "run-id.txt"  # in the tracker's folder, so that a resumed run goes on as the same one


def _saved_id(folder: Path, settings: Settings) -> str | None:
    if not settings.resume or not (folder / RUN_ID).is_file():
        return None
    return (folder / RUN_ID).read_text().strip() or None


def _parameters(settings: Settings) -> dict[str, Any]:
    """The settings as they are saved, so without the access token."""
    return tomllib.loads(settings.to_toml())


@contextmanager
def _tensorboard(folder: Path, settings: Settings, done: int) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(folder), purge_step=done + 1) as writer:

        def log(step: int, numbers: dict[str, float]) -> None:
            for name, value in numbers.items():
                writer.add_scalar(name, value, step)

        yield log


@contextmanager
def _wandb(folder: Path, settings: Settings, done: int) -> Iterator[Log]:
    import wandb

    run = wandb.init(
        dir=os.environ.get("WANDB_DIR", folder.parent),  # It adds "wandb".
        project=os.environ.get("WANDB_PROJECT", PROJECT),
        name=os.environ.get("WANDB_NAME", folder.absolute().parent.name),
        id=_saved_id(folder, settings) or os.environ.get("WANDB_RUN_ID") or secrets.token_hex(8),
        resume="allow",
        config=_parameters(settings),
        # The command line may hold --token, and W&B would send it with the machine's details.
        settings=wandb.Settings(x_disable_meta=True, console="off", quiet=True),
    )
    with run:
        (folder / RUN_ID).write_text(run.id)
        run.define_metric(
            "*", step_metric="step"
        )  # W&B's own count cannot go back, and a resumed run may.
        yield lambda step, numbers: run.log({"step": step, **numbers})


@contextmanager
def _mlflow(folder: Path, settings: Settings, done: int) -> Iterator[Log]:
    import mlflow

    experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
    if "MLFLOW_TRACKING_URI" not in os.environ:
        mlflow.set_tracking_uri(f"sqlite:///{folder.absolute()}/mlflow.db")
    if "MLFLOW_EXPERIMENT_ID" not in os.environ:
        mlflow.set_experiment(experiment)
    known = _saved_id(folder, settings)
    with mlflow.start_run(known, run_name=folder.absolute().parent.name) as run:
        (folder / RUN_ID).write_text(run.info.run_id)
        if not known:  # MLflow lets no parameter change.
            mlflow.log_params(_parameters(settings))
        try:
            yield lambda step, numbers: mlflow.log_metrics(numbers, step, synchronous=False)
        finally:
            mlflow.flush_async_logging()


# Each is a setting, an extra of the package, a module and a folder of the run.
TRACKERS: dict[str, Callable[[Path, Settings, int], AbstractContextManager[Log]]] = {
    "tensorboard": _tensorboard,
    "wandb": _wandb,
    "mlflow": _mlflow,
}


def _chosen(settings: Settings) -> list[str]:
    return [name for name in TRACKERS if getattr(settings, name)]


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each client has errors of its own.
        raise ValueError(f"--{name} cannot start: {error}; or go on with --no-{name}") from None


def _check_wandb_login(wandb: Any) -> None:
    try:
        if wandb.setup().settings.mode not in ("offline", "disabled") and not wandb.login(
            prompt=False
        ):
            raise ValueError(
                "you are not logged in; run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline"
            )
    finally:
        wandb.teardown()  # The first rank starts a service of its own.


def check_trackers(settings: Settings, connect: bool) -> None:
    """Refuses a tracker that is not installed, and with `connect` one that would not let the run in."""
    clients = {}
    for name in _chosen(settings):
        try:
            clients[name] = importlib.import_module(name)
        except ImportError:
            raise ValueError(
                f"--{name} needs {name}; install this package's [{name}] extra"
            ) from None
    if connect and "wandb" in clients:
        with _naming("wandb"):
            _check_wandb_login(clients["wandb"])
    if connect and "mlflow" in clients and "MLFLOW_TRACKING_URI" in os.environ:
        os.environ.setdefault(
            "MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3"
        )  # Its own seven take minutes to fail.
        with _naming("mlflow"):
            clients["mlflow"].search_experiments(max_results=1)


def start_trackers(
    run: Path, settings: Settings, done: int, enter: Callable[[AbstractContextManager[Log]], Log]
) -> dict[str, Log]:
    """Those that the settings ask for, after step `done`. `enter` is that of the stack which will close them."""
    logs = {}
    for name in _chosen(settings):
        (run / name).mkdir(exist_ok=True)
        with _naming(name):
            logs[name] = enter(TRACKERS[name](run / name, settings, done))
    return logs
