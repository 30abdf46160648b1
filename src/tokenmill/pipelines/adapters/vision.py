"""Turns tiles into embeddings with a language model's vision tower. The language model is never loaded."""

import copy
from pathlib import Path

import numpy as np
import torch
import transformers
import xxhash
from transformers.initialization import no_init_weights

from tokenmill.checkpoint.folder import Folder
from tokenmill.checkpoint.gguf.mmproj import open_mmproj
from tokenmill.checkpoint.towers import TEXT_ONLY_HINT, FolderTower, TowerFiles
from tokenmill.errors import CheckpointError
from tokenmill.models.vision import read_processor
from tokenmill.pipelines.adapters.device import Device
from tokenmill.pipelines.adapters.towers import TOWERS
from tokenmill.pipelines.messages import ImageTile, PipelineConfig, PipelineReady, Tick


class VisionAdapter:
    def __init__(self, config: PipelineConfig) -> None:
        self._device = Device(config)
        self._embedding_scale = config.embedding_scale
        files = open_mmproj(Path(config.mmproj)) if config.mmproj else FolderTower(Folder(Path(config.model.path)))
        pixel_format = read_processor(files).pixels
        self._mean = np.array(pixel_format.mean, np.float32)
        self._std = np.array(pixel_format.std, np.float32)

        model_config = transformers.AutoConfig.for_model(**copy.deepcopy(files.config.values))
        with no_init_weights():
            self.tower = TOWERS[model_config.model_type](model_config).eval()
        try:
            identity = self._load_weights(files)
        except CheckpointError as error:
            raise CheckpointError(f"{error} {TEXT_ONLY_HINT}") from None
        self.ready = PipelineReady(str(self._device), identity=identity)

    def run(self, items: list[ImageTile], tick: Tick) -> list[bytes]:
        # A large image can take minutes on a CPU. Each layer shows progress, and is a chance to cancel.
        lists = [module for module in self.tower.modules() if isinstance(module, torch.nn.ModuleList)]
        hooks = [layer.register_forward_pre_hook(lambda *_: tick(0)) for layers in lists for layer in layers]
        try:
            return [self._encode(item) for item in items]
        finally:
            for hook in hooks:
                hook.remove()

    def preprocess(self, tile: ImageTile) -> tuple[torch.Tensor, ...]:
        pixels = np.frombuffer(tile.pixels, np.uint8).reshape(tile.height, tile.width, 3)
        return self.tower.patchify(torch.from_numpy((pixels / np.float32(255) - self._mean) / self._std))

    def _encode(self, tile: ImageTile) -> bytes:
        rows = self.tower(*map(self._to_device, self.preprocess(tile))).float().cpu().numpy()
        if not np.isfinite(rows).all():
            raise FloatingPointError("the vision tower gave embeddings that are not finite")
        rows /= self._embedding_scale
        return bytes(rows.tobytes())

    def _load_weights(self, files: TowerFiles) -> bytes:
        """Copies each tensor, so that a write to the file cannot change it. Returns their digest."""
        digest = xxhash.xxh3_128(self._mean.tobytes() + self._std.tobytes())
        tensors = self.tower.state_dict(keep_vars=True)
        files.check_all_used(tensors.keys())
        for name, tensor in tensors.items():
            values = np.array(files.tensor(name, tuple(tensor.shape)), order="C")
            digest.update(values.reshape(-1).data)
            tensor.data = self._to_device(torch.from_numpy(values))
        # Rotary frequencies keep their precision.
        self.tower.to(self._device.name)
        return digest.digest()

    def _to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        dtype = self._device.dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.to(self._device.name, dtype)


load = VisionAdapter
