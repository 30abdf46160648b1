"""Numbers that overflow inside a borrowed model fail the batch, and never become text."""

import numpy as np
import pytest
import torch
from support import media

from tokenmill.checkpoint.source import Source
from tokenmill.pipelines.adapters.vision import VisionAdapter
from tokenmill.pipelines.adapters.whisper import WhisperAdapter
from tokenmill.pipelines.messages import AudioClip, ImageTile, PipelineConfig
from tokenmill.worker.model_config import ModelConfig


@pytest.fixture(autouse=True)
def _own_torch_state():
    """A pipeline sets these for its whole process."""
    threads = torch.get_num_threads()
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)


def spec(task, name):
    source = Source(str(name), None)
    source.fetch_weights()
    return PipelineConfig(task, ModelConfig.of(source, "none"), threads=1, device="cpu")


@pytest.mark.filterwarnings("ignore")
def test_whisper():
    media.from_hub(media.LISTENER)
    whisper = WhisperAdapter(spec("transcribe", media.LISTENER))
    clips = [AudioClip(samples=np.zeros(16_000, np.int16).tobytes(), language="en", prompt="", temperature=0)]
    assert whisper.run(clips, lambda _: None)[0].language == "en"
    whisper._model.model.decoder.layer_norm.weight[0] = torch.nan
    with pytest.raises(FloatingPointError, match="logits that are not finite"):
        whisper.run(clips, lambda _: None)


def test_a_vision_tower(tmp_path):
    tower = VisionAdapter(spec("generate", media.save_seer(tmp_path)))
    tiles = [ImageTile(bytes(3 * 32 * 32), 32, 32)]
    assert np.isfinite(np.frombuffer(tower.run(tiles, lambda _: None)[0], np.float32)).all()
    next(tower.tower.connector.parameters())[0, 0] = torch.inf
    with pytest.raises(FloatingPointError, match="embeddings that are not finite"):
        tower.run(tiles, lambda _: None)
