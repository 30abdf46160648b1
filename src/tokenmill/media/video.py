"""Takes frames from a video, and writes frames as one."""

import io
from collections.abc import Iterator, Sequence

import av
import numpy as np
from PIL import Image

from tokenmill.media.containers import check_seconds, check_whole, damaged, decoder_options, opened, stated_seconds
from tokenmill.media.images import check_pixels

_KINDS = "an MP4, WebM, MKV, AVI or GIF video"
# Frames that may be decoded on the way from a key frame to a wanted one.
_FARTHEST = 1000


def sample(data: bytes, field: str, count: int, most_seconds: float, most_pixels: int) -> Iterator[Image.Image]:
    """Up to `count` upright frames, from the middles of equal parts."""
    with opened(data, field, _KINDS, most_seconds, most_pixels) as container:
        if not container.streams.video or not (stream := container.streams.video[0]).codec_context:
            raise damaged(field, "has no video that can be read")
        check_pixels(stream.codec_context.width, stream.codec_context.height, most_pixels, field)
        stream.codec_context.options = decoder_options(most_pixels)
        # Read from the packets, which are not decoded, since a recording often states no duration.
        stamped = ((each.dts if each.pts is None else each.pts, each) for each in container.demux(stream) if each.size)
        packets = [(time, packet) for time, packet in stamped if time is not None]
        if not packets or not stream.time_base:
            raise damaged(field, "has no frames")
        times = sorted(time for time, packet in packets if not packet.is_discard) or [packets[0][0]]
        seconds = float((times[-1] - times[0] + (packets[-1][1].duration or 0)) * stream.time_base)
        check_seconds(seconds, most_seconds, field)
        check_whole(stated_seconds(container, stream), seconds, field)
        for wanted in sorted({times[(2 * part + 1) * len(times) // (2 * count)] for part in range(count)}):
            first = max(
                (at for at, (time, packet) in enumerate(packets) if packet.is_keyframe and time <= wanted), default=0
            )
            if (frame := _decode(stream, [packet for _, packet in packets[first : first + _FARTHEST]], wanted)) is None:
                raise damaged(field, "has a frame that cannot be decoded")
            yield frame.to_image().rotate(frame.rotation, expand=True)  # type: ignore[no-untyped-call]


def _decode(
    stream: av.VideoStream, packets: "Sequence[av.Packet[av.VideoStream]]", wanted: int
) -> av.VideoFrame | None:
    """The wanted frame, or the last before it that is within reach."""
    stream.codec_context.flush_buffers()
    frame = None
    for packet in [*packets, None]:
        for frame in stream.codec_context.decode(packet):
            if frame.pts is not None and frame.pts >= wanted:
                return frame
    return frame


def encode(frames: Sequence[bytes], width: int, height: int, rate: int) -> bytes:
    """H.264 in MP4, which every browser plays."""
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("h264", rate)
        stream.width, stream.height = width, height
        stream.pix_fmt = "yuv444p" if width % 2 or height % 2 else "yuv420p"
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(np.frombuffer(pixels, np.uint8).reshape(height, width, 3), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()
