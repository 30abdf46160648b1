"""Transcribes clips with Whisper."""

import itertools
from typing import Any

import numpy as np
import torch
import transformers

from tokenmill.errors import InvalidRequestError
from tokenmill.media.clips import RATE
from tokenmill.pipelines.adapters.device import Device, check_loaded, own_weights
from tokenmill.pipelines.messages import AudioClip, ClipScores, PipelineConfig, PipelineReady, Tick, Transcription


class WhisperAdapter:
    def __init__(self, config: PipelineConfig) -> None:
        device = Device(config)
        self._device = device
        self._processor = transformers.WhisperProcessor.from_pretrained(config.model.path)
        model, report = transformers.WhisperForConditionalGeneration.from_pretrained(
            config.model.path, use_safetensors=True, dtype=device.dtype, output_loading_info=True
        )
        check_loaded(report, config.model.path)
        self._model = model.to(device.name).eval()
        own_weights(self._model)
        generation_config = model.generation_config
        is_multilingual = getattr(generation_config, "is_multilingual", False)
        names = getattr(generation_config, "lang_to_id", {}) if is_multilingual else {}
        self._languages = {token: name.strip("<|>") for name, token in names.items()}
        self.ready = PipelineReady(str(device))

    def run(self, items: list[AudioClip], tick: Tick) -> list[Transcription]:
        first = items[0]
        audio = [np.frombuffer(item.samples, np.int16) / np.float32(32768) for item in items]
        inputs = self._processor.feature_extractor(
            audio, sampling_rate=RATE, return_attention_mask=True, return_tensors="pt"
        )
        features = inputs.input_features.to(self._device.name, self._device.dtype)
        options: dict[str, Any] = {}
        languages = [item.language or "en" for item in items]
        if self._languages:
            if first.language is None:
                languages = [self._languages[token] for token in self._model.detect_language(features).tolist()]
            options |= {"language": languages, "task": "transcribe"}
        if first.prompt:
            options["prompt_ids"] = self._prompt(first.prompt)

        def on_token(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            tick(0)
            # Suppressed tokens are minus infinity, so only each row's best is looked at.
            if not scores.amax(-1).isfinite().all():
                raise FloatingPointError("the model gave logits that are not finite; try another --dtype")
            return scores

        output = self._model.generate(
            features,
            attention_mask=inputs.attention_mask.to(self._device.name),
            temperature=first.temperature,
            num_beams=1,
            return_timestamps=True,
            return_segments=True,
            logits_processor=transformers.LogitsProcessorList([on_token]),
            **options,
        )
        transcriptions = []
        for index, segments in enumerate(output["segments"]):
            transcription = Transcription(languages[index], [self._segment(segment) for segment in segments])
            if items[index].wants_scores and segments:
                tick(0)
                segment_tokens = [segment["tokens"].tolist() for segment in segments]
                start = self._start(languages[index], options.get("prompt_ids"))
                transcription.scores = self._score(features[index : index + 1], start, segment_tokens)
            transcriptions.append(transcription)
        return transcriptions

    def _start(self, language: str, prompt_ids: torch.Tensor | None) -> list[int]:
        """What the decoder reads before a transcript."""
        config = self._model.generation_config
        start = [] if prompt_ids is None else prompt_ids.tolist()
        start.append(config.decoder_start_token_id)
        if self._languages:
            start += [config.lang_to_id[f"<|{language}|>"], config.task_to_id["transcribe"]]
        return list(start)

    def _score(self, features: torch.Tensor, start: list[int], segment_tokens: list[list[int]]) -> ClipScores:
        """In a pass of its own, since `generate` keeps no logits for the start, where no speech is predicted."""
        config = self._model.generation_config
        tokens = [*start, *itertools.chain(*segment_tokens), self._processor.tokenizer.eos_token_id]
        token_ids = torch.tensor(tokens[: self._model.config.max_target_positions], device=self._device.name)
        with torch.inference_mode():
            logits = self._model(features, decoder_input_ids=token_ids[None, :-1], use_cache=False).logits[0]
        logprobs = logits.float().log_softmax(-1)
        chosen = logprobs.gather(1, token_ids[1:, None])[len(start) - 1 :]
        # In every Whisper vocabulary, the token for no speech is the one before that for no timestamps.
        no_speech = logprobs[start.index(config.decoder_start_token_id), config.no_timestamps_token_id - 1]
        return ClipScores(
            avg_logprob=float(chosen.mean()), no_speech_prob=float(no_speech.exp()), segment_tokens=segment_tokens
        )

    def _prompt(self, text: str) -> torch.Tensor:
        """Whisper reads only the end of a long prompt."""
        try:
            tokens = self._processor.get_prompt_ids(text, return_tensors="pt")
        except ValueError:
            raise InvalidRequestError("prompt: must not spell one of the model's special tokens") from None
        most = self._model.config.max_target_positions // 2 - 2
        return torch.cat([tokens[:1], tokens[1:][-most:]]).to(self._device.name)

    def _segment(self, segment: dict[str, Any]) -> tuple[float, float, str]:
        text = self._processor.tokenizer.decode(segment["tokens"], skip_special_tokens=True)
        return float(segment["start"]), float(segment["end"]), text


load = WhisperAdapter
