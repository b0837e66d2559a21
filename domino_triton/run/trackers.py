"""Sends a run's numbers to TensorBoard, Weights & Biases or MLflow, through their own clients."""

import importlib
import os
import secrets
import tomllib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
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
    """Returns the settings as they are saved, so without the access token."""
    return tomllib.loads(settings.to_toml())


@contextmanager
def _tensorboard(folder: Path, settings: Settings, steps_done: int) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(folder), purge_step=steps_done + 1) as writer:

        def log(step: int, numbers: dict[str, float]) -> None:
            for name, value in numbers.items():
                writer.add_scalar(name, value, step)

        yield log


@contextmanager
def _wandb(folder: Path, settings: Settings, steps_done: int) -> Iterator[Log]:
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
        # W&B's own count of steps cannot go back, and a resumed run may.
        run.define_metric("*", step_metric="step")
        yield lambda step, numbers: run.log({"step": step, **numbers})


@contextmanager
def _mlflow(folder: Path, settings: Settings, steps_done: int) -> Iterator[Log]:
    import mlflow

    experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
    if "MLFLOW_TRACKING_URI" not in os.environ:
        mlflow.set_tracking_uri(f"sqlite:///{folder.absolute()}/mlflow.db")
    if "MLFLOW_EXPERIMENT_ID" not in os.environ:
        mlflow.set_experiment(experiment)
    saved_id = _saved_id(folder, settings)
    with mlflow.start_run(saved_id, run_name=folder.absolute().parent.name) as run:
        (folder / RUN_ID).write_text(run.info.run_id)
        if not saved_id:  # MLflow lets no parameter change.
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
def _starting(name: str) -> Iterator[None]:
    """Words any error in the block as one about the tracker's flag."""
    try:
        yield
    except Exception as error:  # Each client has errors of its own.
        raise ValueError(f"--{name} cannot start: {error}; or go on with --no-{name}") from None


def _check_wandb_login(wandb: Any) -> None:
    try:
        online = wandb.setup().settings.mode not in ("offline", "disabled")
        if online and not wandb.login(prompt=False):
            raise ValueError(
                "you are not logged in; run `wandb login`, "
                "or set WANDB_API_KEY or WANDB_MODE=offline"
            )
    finally:
        wandb.teardown()  # The first rank starts a service of its own.


def check_trackers(settings: Settings, connect: bool) -> None:
    """Refuses a tracker that is not installed, or with `connect` would not let the run in."""
    clients = {}
    for name in _chosen(settings):
        try:
            clients[name] = importlib.import_module(name)
        except ImportError:
            raise ValueError(
                f"--{name} needs {name}; install this package's [{name}] extra"
            ) from None
    if connect and "wandb" in clients:
        with _starting("wandb"):
            _check_wandb_login(clients["wandb"])
    if connect and "mlflow" in clients and "MLFLOW_TRACKING_URI" in os.environ:
        # Its own seven retries take minutes to fail.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")
        with _starting("mlflow"):
            clients["mlflow"].search_experiments(max_results=1)


def start_trackers(
    run: Path,
    settings: Settings,
    steps_done: int,
    stack: ExitStack,
) -> dict[str, Log]:
    """Starts the trackers that the settings ask for. `stack` will close them."""
    logs = {}
    for name in _chosen(settings):
        (run / name).mkdir(exist_ok=True)
        with _starting(name):
            logs[name] = stack.enter_context(TRACKERS[name](run / name, settings, steps_done))
    return logs
