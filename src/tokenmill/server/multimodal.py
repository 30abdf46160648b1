"""Turns a prompt's images and videos into embeddings, in a process apart from the engine, and caches them."""

import asyncio
import hashlib
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial

import msgspec
from PIL.Image import Image

from tokenmill.checkpoint.gguf.mmproj import Mmproj
from tokenmill.errors import InvalidRequestError, TooLongError
from tokenmill.frontend.input_processor import ProcessedRequest
from tokenmill.frontend.served_model import ServedModel
from tokenmill.media import images, sources, video
from tokenmill.params import Conversation, Shown, ShownTile
from tokenmill.pipelines.client import PipelineClient
from tokenmill.pipelines.messages import ImageTile, PipelineConfig
from tokenmill.server.admission import Claim
from tokenmill.server.base import LIGHT_BYTES, BaseService
from tokenmill.telemetry.stages import Stages
from tokenmill.text.memo import Memo
from tokenmill.text.pictures import Picture


class _Item(msgspec.Struct, array_like=True):
    """One image or video."""

    placeholder: str
    """The text that stands for it in the prompt."""
    num_frames: int
    tiles: list[ShownTile]
    tile_size: tuple[int, int]
    data: list[bytes]
    """For each tile: pixels at first, and embeddings once it is encoded."""
    is_encoded: bool = False


@dataclass
class MultimodalInputs:
    """One request's images and videos."""

    conversation: Conversation
    num_items: int
    num_encoded: int = 0
    """Those that were not in the encoder cache."""
    items: dict[bytes, _Item] = field(default_factory=dict)
    """By cache key."""
    stages: Stages = field(default_factory=Stages)

    def details(self) -> dict[str, object]:
        return {"images": self.num_items, "images_encoded": self.num_encoded, **self.stages.details("image_")}


def encoder_config(model: ServedModel) -> PipelineConfig:
    engine = model.engine_config
    vision = model.vision_support.vision
    assert vision is not None
    return PipelineConfig(
        task="generate",
        model=engine.model,
        threads=engine.threads,
        device=engine.platform.device,
        mmproj=str(vision.tower.path) if isinstance(vision.tower, Mmproj) else "",
        embedding_scale=model.model_spec.embedding_scale,
    )


class MultimodalProcessor:
    def __init__(self, service: BaseService, model: ServedModel, encoder: PipelineClient) -> None:
        assert model.vision_support.vision is not None
        self.encoder = encoder
        self._service = service
        self._settings = service.settings
        self._vision = model.vision_support.vision
        self._row_bytes = 4 * model.model_spec.hidden_size * (1 + model.model_spec.num_deepstack_layers)
        self._encoder_cache = Memo(service.settings.image_cache_bytes)
        # Requests with only text never wait for this thread.
        self._decode_thread = ThreadPoolExecutor(1, "pictures")
        self._encode_locks: weakref.WeakValueDictionary[bytes, asyncio.Lock] = weakref.WeakValueDictionary()

    async def load(
        self, conversation: Conversation, pictures: Sequence[Picture], scope: bytes, claim: Claim
    ) -> MultimodalInputs:
        """Fetches the files, and decodes those that are not cached. That is enough to count the prompt's tokens."""
        self._check_num_frames(len(pictures))
        self._check_videos(pictures)
        started_at = time.monotonic()
        inputs = MultimodalInputs(conversation, num_items=len(pictures))
        shown = []
        num_frames = 0
        num_tokens = 0
        for picture in pictures:
            key, file = await self._fetch(picture, scope, claim)
            if key not in inputs.items:
                inputs.items[key] = self._cached(key) or await self._decode_on_thread(key, picture, file)
                _claim_more(claim, sum(map(len, inputs.items[key].data)))
            item = inputs.items[key]
            shown.append(Shown(item.placeholder, item.tiles))
            num_frames += item.num_frames
            self._check_num_frames(num_frames)
            num_tokens += sum(tile.num_tokens for tile in item.tiles)
            if self._service.context and num_tokens > self._service.context:
                raise TooLongError(num_tokens, self._service.context, exact=False)
        inputs.stages.seconds["preprocess"] = time.monotonic() - started_at
        inputs.conversation = replace(conversation, pictures=shown)
        return inputs

    async def encode(self, inputs: MultimodalInputs, prompt: ProcessedRequest, claim: Claim) -> None:
        """Gives the prompt's tiles their embeddings."""
        tiles = prompt.engine_request.tiles
        # What could never be held is refused before the encoder spends time on it.
        claim.check_size(prompt.max_bytes + 2 * self._row_bytes * sum(tile.count for tile in tiles))
        embeddings: dict[bytes, bytes] = {}
        for key, item in inputs.items.items():
            if not item.is_encoded:
                # Requests that bring one image together encode it once.
                async with self._encode_locks.setdefault(key, asyncio.Lock()):
                    item = self._cached(key) or await self._run_encoder(key, item, inputs, claim)
            embeddings |= zip([tile.digest for tile in item.tiles], item.data, strict=True)
        inputs.items.clear()
        for tile in tiles:
            tile.rows = embeddings[tile.digest]
            # KV on disk or in another server may have come from another mmproj file.
            tile.digest = hashlib.sha256(self.encoder.ready.identity + tile.digest).digest()

        metrics = self.encoder.metrics
        metrics.answered(inputs.stages, inputs.num_items)
        metrics.cache_queries.inc(inputs.num_items)
        metrics.cache_hits.inc(inputs.num_items - inputs.num_encoded)

    async def _fetch(self, picture: Picture, scope: bytes, claim: Claim) -> tuple[bytes, bytes]:
        """Returns its cache key and its file."""
        downloaded = None
        if not sources.is_inline(picture.url):
            hosts = self._settings.allowed_media_domains
            max_bytes = self._settings.max_body_bytes
            downloaded = await sources.fetch(picture.url, hosts, max_bytes, partial(_claim_more, claim), picture.field)

        def read() -> tuple[bytes, bytes]:
            file = sources.inline(picture.url, picture.field) if downloaded is None else downloaded
            return Memo.key(scope, bytes([picture.is_video, picture.is_coarse]) + hashlib.sha256(file).digest()), file

        return await self._service.compute(LIGHT_BYTES + len(downloaded or picture.url), read)

    async def _run_encoder(self, key: bytes, item: _Item, inputs: MultimodalInputs, claim: Claim) -> _Item:
        tiles = [ImageTile(pixels, *item.tile_size) for pixels in item.data]
        embeddings = await self.encoder.run(tiles, claim.account, inputs.stages)
        inputs.num_encoded += 1
        encoded = msgspec.structs.replace(item, data=embeddings, is_encoded=True)
        # One that does not fit would only empty the cache.
        if sum(map(len, embeddings)) < self._settings.image_cache_bytes:
            self._encoder_cache.put(key, msgspec.msgpack.encode(encoded))
        return encoded

    def _cached(self, key: bytes) -> _Item | None:
        packed = self._encoder_cache.get(key)
        return msgspec.msgpack.decode(packed, type=_Item) if packed else None

    async def _decode_on_thread(self, key: bytes, picture: Picture, file: bytes) -> _Item:
        abandoned = threading.Event()
        try:
            return await asyncio.get_running_loop().run_in_executor(
                self._decode_thread, lambda: self._cached(key) or self._decode(picture, file, abandoned)
            )
        finally:
            abandoned.set()

    def _decode(self, picture: Picture, file: bytes, abandoned: threading.Event) -> _Item:
        processor = self._vision.processor
        item = _Item(placeholder="", num_frames=0, tiles=[], tile_size=(0, 0), data=[])
        for frame in self._frames(picture, file, abandoned):
            try:
                layout = processor.layout(*frame.size, is_coarse=picture.is_video or picture.is_coarse)
            except InvalidRequestError as error:
                raise InvalidRequestError(error.reason, picture.field, error.code) from None
            item.placeholder += layout.text
            item.num_frames += 1
            item.tile_size = layout.tile_size
            for pixels in images.tiles(frame, layout.sizes, layout.tile_size, processor.pixels.resample):
                # The same bytes in another shape are another image.
                digest = hashlib.sha256(b"%d x %d:" % layout.tile_size + pixels).digest()
                tile = ShownTile(
                    digest=digest,
                    token_id=self._vision.image_token_id,
                    num_tokens=layout.tile_tokens,
                    grid_width=layout.grid_width,
                )
                item.tiles.append(tile)
                item.data.append(pixels)
        return item

    def _frames(self, picture: Picture, file: bytes, abandoned: threading.Event) -> Iterator[Image]:
        settings = self._settings
        if not picture.is_video:
            return iter([images.decode(file, picture.field, settings.max_image_pixels)])
        limits = (settings.video_frames, settings.max_media_seconds, settings.max_image_pixels)
        return video.sample(file, picture.field, *limits, abandoned.is_set)

    def _check_videos(self, pictures: Sequence[Picture]) -> None:
        for picture in pictures:
            if picture.is_video and not self._vision.processor.takes_video:
                reason = "video is not supported for this model; send its frames as images"
                raise InvalidRequestError(reason, picture.field, "unsupported_parameter")
        limit = self._settings.max_videos
        num_videos = sum(picture.is_video for picture in pictures)
        if limit is not None and num_videos > limit:
            reason = f"has too many videos: {num_videos:,}, and the limit is {limit:,} (--max-videos)"
            raise InvalidRequestError(reason, "prompt", "media_too_large")

    def _check_num_frames(self, num_frames: int) -> None:
        limit = self._settings.max_images
        if num_frames > limit:
            reason = f"has {num_frames:,} or more images and frames, but the limit is {limit:,} (--max-images)"
            raise InvalidRequestError(reason, "prompt", "media_too_large")


def _claim_more(claim: Claim, num_bytes: int) -> None:
    claim.check_size(claim.bytes + num_bytes)
    claim.resize(claim.bytes + num_bytes, claim.sequences)
