"""Log a run to MLflow through a callback. Needs `pip install mlflow`; see the result with `mlflow ui`."""

import os

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")

import mlflow

from gres_gym import Progress, train

mlflow.set_tracking_uri("sqlite:///mlflow.db")
mlflow.set_experiment("CartPole")
options = {"algo": "gres-plus", "env": "CartPole-v1", "steps": 30_000, "seed": 0}
next_step = 0


def log(progress: Progress) -> None:
    """A callback runs after every generation, which can take less time than a write to MLflow."""
    global next_step
    if progress.steps >= next_step:
        next_step = progress.steps + options["steps"] // 50
        mlflow.log_metrics({name: x for name, x in progress.metrics.items() if x is not None}, step=progress.steps)


with mlflow.start_run():
    mlflow.log_params(options)
    run = train(**options, callbacks=[log])
    mlflow.log_metric("final_return", run.mean_return, step=run.steps)
    mlflow.log_artifact(str(run.dir / "policy.safetensors"))
print("return:", run.mean_return)
