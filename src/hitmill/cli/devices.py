"""``hitmill devices``."""

import json
import re

import click

from hitmill.devices.reports import describe_device, describe_gpu
from hitmill.devices.selection import get_gpu_count, prepare_device
from hitmill.kernels.targets.cpu import CpuTarget
from hitmill.kernels.targets.geometry import KNOWN_GPUS, get_known_gpu
from hitmill.schemas.devices import DeviceReport


@click.command("devices")
@click.option("--arch", help=f"Plan for a GPU that need not be present: {', '.join(KNOWN_GPUS)}.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list; with --arch, one object.")
def command(arch: str | None, as_json: bool) -> None:
    """List the devices and each kernel's launch plan. Each GPU is checked against the CPU first."""
    if arch is None:
        reports = [
            describe_device(CpuTarget()),
            *(prepare_device(f"gpu:{index}") for index in range(get_gpu_count())),
        ]
    elif re.fullmatch(r"sm_\d+|gfx[\da-f]+", arch):
        reports = [describe_gpu(get_known_gpu(arch), {})]
    else:
        raise click.BadParameter("expected an architecture such as sm_90 or gfx942", param_hint="--arch")
    if as_json:
        objects = [report.model_dump() for report in reports]
        click.echo(json.dumps(objects[0] if arch else objects, indent=2))
    else:
        click.echo("\n\n".join(map(_format_report, reports)))


def _format_report(report: DeviceReport) -> str:
    properties = [
        report.name,
        report.arch,
        f"{report.compute_units} {'compute units' if report.kernels else 'cores'}",
    ]
    properties += [f"warps of {report.warp_size}"] * bool(report.warp_size) + ["tuned"] * report.tuned
    if report.memory_bytes:
        properties.append(f"{report.memory_bytes / 2**30:.0f} GiB")
    lines = [f"{report.device or 'not present'}: {', '.join(properties)}"]
    if report.kernels:
        lines.append(f"  {'kernel':28} threads  minimum  resident  blocks  launch bounds")
    lines += [
        f"  {k.name:28} {k.threads:7} {k.min_blocks:8} {k.resident_blocks:9} {k.blocks:7}  {k.launch_bounds}"
        for k in report.kernels
    ]
    return "\n".join(lines)
