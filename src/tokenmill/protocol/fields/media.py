"""The fields of transcription, speech, images and video."""

from tokenmill.protocol.fields.common import PROVIDER_ONLY
from tokenmill.protocol.fields.rules import Shape, each, honoured, left_out, refused

_MODEL = honoured(is_whole=True)
_NO_SPEAKERS = refused("speakers are not told apart")
# A form's values are text.
_FALSE = (False, "false", "False")

TRANSCRIPTIONS = Shape(
    "Transcription",
    {
        "model": _MODEL,
        **each("file language prompt temperature", honoured()),
        "response_format": honoured(
            values={**each("json text srt vtt verbose_json", honoured()), "diarized_json": _NO_SPEAKERS}
        ),
        "timestamp_granularities": refused("only segments are timed", neutral=(["segment"], "segment")),
        "stream": refused("a transcript is sent whole", neutral=_FALSE),
        "include": refused("verbose_json has each segment's avg_logprob"),
        **each("known_speaker_names known_speaker_references", _NO_SPEAKERS),
        "to_language": refused("speech is not translated"),
        "n": refused("there is one transcript", neutral=("1",)),
        "use_beam_search": refused("the server lacks this sampler", neutral=_FALSE),
        "chunking_strategy": left_out("audio is cut at its pauses", neutral=("auto",)),
        **each("keywords hotwords", left_out("put such words in `prompt`")),
        "languages": left_out("the language is detected, unless `language` names it"),
        **each(
            """seed top_p top_k min_p frequency_penalty presence_penalty repetition_penalty length_penalty
            max_completion_tokens""",
            left_out("only `temperature` changes the decoding"),
        ),
    },
)

SPEECH = Shape(
    "Speech",
    {
        "model": _MODEL,
        **each("input speed", honoured()),
        "voice": honoured("one of OpenAI's names that the model lacks is left out", is_whole=True),
        "response_format": honoured(values=("mp3", "opus", "aac", "flac", "wav", "pcm")),
        "instructions": left_out("a voice has one manner of speaking", neutral=("",)),
        "stream_format": refused("audio is streamed as plain bytes", neutral=("audio",)),
    },
)

DIFFUSION = {
    "model": _MODEL,
    **each("prompt negative_prompt num_inference_steps guidance_scale seed user", honoured()),
    "size": honoured("`auto`, or any width and height that the model makes", is_whole=True),
    **each("width height", refused("give both in size")),
    **each(
        "image mask input_reference input_reference[image_url] input_reference[file_id]",
        refused("only text is read"),
    ),
    "quality": left_out("set `num_inference_steps`", neutral=("auto", "standard")),
    **each("style complexity", left_out("describe it in the prompt")),
    "moderation": left_out("the server moderates nothing", neutral=("auto",)),
    "safety_identifier": PROVIDER_ONLY,
    "background": refused("there is no alpha channel", neutral=("auto", "opaque")),
    "stream": refused("the result is sent whole", neutral=_FALSE),
    "partial_images": left_out("the result is sent whole", neutral=(0,)),
    "response_format": refused("the server hosts no files, so ask for b64_json", neutral=("b64_json",)),
}
_STILL_PIXELS = refused("the model makes still images, of pixels")
IMAGES = Shape(
    "Images",
    {
        **DIFFUSION,
        **each("n output_compression", honoured()),
        "output_format": honoured(values={**each("png jpeg webp", honoured()), **each("gif svg", _STILL_PIXELS)}),
        **each("frame_count frame_duration_ms num_frames seconds svg", _STILL_PIXELS),
    },
)
VIDEOS = Shape(
    "Video",
    {
        **DIFFUSION,
        **each("fps num_frames", honoured()),
        "seconds": honoured("any length that the model makes", is_whole=True),
        "n": refused("a job makes one video", neutral=(1, "1")),
        **each("frame_count frame_duration_ms", refused("set num_frames and fps")),
    },
)
