"""``hitmill tune``."""

from collections.abc import Callable

import click
import numpy as np
import pyarrow as pa
from tqdm import tqdm

from hitmill.devices.selection import activate_target, open_gpu
from hitmill.devices.tuning import list_candidate_plans, save_plans, tune_kernels
from hitmill.kernels.language import Array
from hitmill.kernels.targets.gpu import GpuTarget
from hitmill.pipeline.api import cluster
from hitmill.readers import Upload
from hitmill.simulate import pixels, segments, timepix3, tpc
from hitmill.simulate.repeat import repeat_events
from hitmill.tracks import resolve


@click.command("tune")
@click.option(
    "--gpu", "device_index", default=0, type=click.IntRange(0), help="The index of the GPU. Default: 0."
)
@click.option("--rows", default=4_000_000, type=click.IntRange(1000), help="The size of each trial workload.")
def command(device_index: int, rows: int) -> None:
    """Time each kernel with each candidate geometry, and store the best for this GPU model.

    Calls and workers that start later use it. HITMILL_TUNING_DIR names the directory.
    """
    target = open_gpu(device_index)
    with activate_target(target):
        plans = tqdm(list_candidate_plans(target.properties), desc=target.name, unit="geometry", disable=None)
        timings = tune_kernels(target, _create_workload(target, rows), plans)
    click.echo(f"{'kernel':28} threads  minimum  resident  default µs  best µs")
    for name, (plan, default_s, best_s) in sorted(timings.items()):
        geometry = f"{plan.threads:7} {plan.min_blocks:8} {plan.resident_blocks:9}"
        click.echo(f"{name:28} {geometry} {default_s * 1e6:11.0f} {best_s * 1e6:8.0f}")
    path = save_plans(target.properties, {name: timing.plan for name, timing in timings.items()})
    click.echo(f"Stored in {path}")


def _create_workload(target: GpuTarget, rows: int) -> Callable[[GpuTarget], None]:
    def upload_table(table: pa.Table) -> dict[str, Array]:
        return {name: target.upload(table[name].to_numpy()) for name in table.column_names}

    collisions = upload_table(repeat_events(pixels.generate("cms_pu50", 0, 1), rows))
    digits = upload_table(repeat_events(tpc.simulate(0, tpc.Config(tracks=2000, sectors=range(2))), rows))
    graph = [upload_table(table) for table in segments.generate(0, rows // 4)]
    raw_run = Upload(np.concatenate(list(timepix3.generate_words(0, rows))).tobytes(), "tpx3")

    def run_workload(trial_target: GpuTarget) -> None:
        cluster(collisions, device=trial_target)
        cluster(collisions, device=trial_target, detector="cms-phase1", shape=True)
        cluster(raw_run, device=trial_target)
        cluster(digits, device=trial_target, detector="alice-tpc")
        resolve(*graph, device=trial_target)

    return run_workload
