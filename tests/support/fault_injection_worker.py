"""``python fault_injection_worker.py DIRECTORY worker ...``: the real worker, with injected faults.

A job's name selects the fault that precedes its execution:

- ``hold*`` waits for the file ``NAME.released`` in DIRECTORY. Of ``hold-a-part*``, only part 1 waits.
- ``hold-unresponsive*`` does so without checking for cancellation.
- ``hold-interpreter`` blocks for ever without releasing the interpreter lock, after writing part of a result.
- ``poison`` kills the process.
- ``broken-device`` raises DeviceError in the first attempt.

While DIRECTORY has a file ``hold-checkpoint``, a stream's task publishes its rows and then blocks.

If DIRECTORY has a file ``gpus``, its words are the machine's GPUs, which the CPU simulates. ``GPU-bad`` fails
its self-test.
"""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

from hitmill.cli import main
from hitmill.devices import selection
from hitmill.schemas.errors import DeviceError
from hitmill.workers import consumer, streams

directory = Path(sys.argv.pop(1))
real_execute_task, real_prepare_device = consumer.execute_task, selection.prepare_device


def execute_task(context):
    name = context.task.spec.inputs[0].name
    if name.startswith("hold-a-part") and not context.task.id.endswith(".part-1"):
        name = ""
    if name == "hold-interpreter":
        context.save_outputs({"partial": bytes(2**20)})
    if name.startswith("hold"):
        (directory / f"{name}.held").write_text(str(os.getpid()))
        while not (directory / f"{name}.released").exists():
            if name == "hold-interpreter":
                ctypes.PyDLL(None).sleep(3600)
            if not name.startswith("hold-unresponsive"):
                context.report_progress(0.5)
            time.sleep(0.02)
    if name == "poison":
        os.kill(os.getpid(), signal.SIGKILL)
    if name == "broken-device" and not context.task.lost_count:
        raise DeviceError("an illegal memory access was encountered")
    context.device = "cpu"
    return real_execute_task(context)


def prepare_device(device):
    if device == "cpu":
        return real_prepare_device(device)
    uuid = selection.get_gpu_uuids()[int(os.environ["CUDA_VISIBLE_DEVICES"])]
    if uuid == "GPU-bad":
        raise DeviceError("the GPU's clusters differ from the CPU's")
    return real_prepare_device("cpu").model_copy(update={"kind": "gpu", "name": uuid})


def dump_state(*arguments, real_dump_state=streams.dump_state):
    if (directory / "hold-checkpoint").exists():
        (directory / "checkpoint.held").write_text(str(os.getpid()))
        time.sleep(3600)
    return real_dump_state(*arguments)


consumer.execute_task, streams.dump_state = execute_task, dump_state
if (directory / "gpus").exists():
    selection.get_gpu_uuids, selection.prepare_device = (directory / "gpus").read_text().split, prepare_device
main(prog_name="hitmill")
