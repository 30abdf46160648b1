"""Makes images."""

import base64
from typing import Any

import msgspec

from tokenmill.errors import InvalidRequestError
from tokenmill.media import images
from tokenmill.pipelines.messages import DiffusionInput, DiffusionOutput
from tokenmill.protocol.pictures import read_images
from tokenmill.server.base import LIGHT_BYTES
from tokenmill.server.work.service import WorkRequest

_DEFAULT_PIXELS = 1024 * 1024
# The pixels, the file and its base64.
_PIXEL_BYTES = 10


def pixels_of(item: DiffusionInput) -> int:
    return (item.width or 0) * (item.height or 0) or _DEFAULT_PIXELS


def checked_output(result: Any, item: DiffusionInput) -> DiffusionOutput:
    """Some pipelines round a size in silence."""
    made = msgspec.convert(result, DiffusionOutput)
    if item.width and (made.width, made.height) != (item.width, item.height):
        raise InvalidRequestError(
            f"is not one that this model makes; the nearest is {made.width}x{made.height}", "size"
        )
    return made


async def generate_images(work: WorkRequest) -> None:
    taken = work.service.engine.ready.options
    parsed = await work.read(lambda body: read_images(body, taken, work.settings.max_output_pixels))
    items = [
        DiffusionInput(**parsed.options | {"seed": parsed.options["seed"] + index}) for index in range(parsed.count)
    ]
    work.hold(work.size + _PIXEL_BYTES * pixels_of(items[0]) * parsed.count)
    made = [checked_output(result, items[0]) for result in await work.run(items)]

    def reply() -> bytes:
        files = [images.encode(each.frames[0], each.width, each.height, parsed.form, parsed.quality) for each in made]
        data = [
            {"b64_json": base64.b64encode(file).decode(), "seed": item.seed}
            for file, item in zip(files, items, strict=True)
        ]
        created = int(work.exchange.record.wall_time)
        size = f"{made[0].width}x{made[0].height}"
        return msgspec.json.encode({"created": created, "data": data, "output_format": parsed.form, "size": size})

    data = await work.compute("postprocess", LIGHT_BYTES + len(made[0].frames[0]), reply)
    work.count(1, images=len(made))
    await work.send(data)
