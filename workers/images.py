"""The follow-up task that computes an image of a finished job's clusters."""

import io

from hitmill.images.accumulator import compute_table_image
from hitmill.images.files import write_image
from hitmill.schemas.images import MAX_SERVICE_CELLS, parse_image_settings
from hitmill.workers.task_context import Outputs, TaskContext


def compute_image(context: TaskContext) -> Outputs:
    """Return the image with the argument ``bins`` as a file in the argument ``format``."""
    arguments = context.task.arguments
    clusters = context.read_table(context.get_task(context.task.job).outputs["clusters"])
    settings = parse_image_settings(arguments["bins"])
    image = compute_table_image(clusters, settings, MAX_SERVICE_CELLS, context.report_progress)
    write_image(image, file := io.BytesIO(), arguments["format"])
    return {"image": file.getvalue()}
