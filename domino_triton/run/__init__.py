"""The `train` job.

Before any rank starts, job.py turns the settings (settings.py) and what they name (sources.py) into
a `Job`, and refuses whatever can be refused. Each rank then runs loop.py on that job: a `Worker`
takes the steps, and the first rank's `Journal` records them in the run's folder (run_folder.py).
On preference pairs the worker is a `PairWorker`, and reference.py keeps what DPO compares with.
Each evaluation also prints a few of the model's replies (previews.py).

On GPUs, fitting.py chooses the job's `Layout` (layout.py) for a `Machine` (machine.py). It goes by
search.py, which ranks layouts with step_time.py and counts their memory with estimate.py.
"""
