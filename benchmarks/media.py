"""Times a first and a second question about an image, and speech in both directions."""

import argparse
import base64
import json
import statistics
import tempfile
import time
from pathlib import Path

import openai
from servers import TOKENMILL, serving, tokenmill

from tokenmill.lab.traffic.media import made_up_image

SEER, LISTENER = "HuggingFaceTB/SmolVLM-256M-Instruct", "openai/whisper-tiny"
VOICE = "rhasspy/piper-voices:en_US-ljspeech-medium"


def first_token_seconds(client: openai.OpenAI, image: dict[str, str], question: str) -> float:
    content, began = (
        [{"type": "image_url", "image_url": image}, {"type": "text", "text": question}],
        time.perf_counter(),
    )
    messages = [{"role": "user", "content": content}]
    with client.chat.completions.create(model=SEER, messages=messages, max_tokens=4, stream=True) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content or chunk.choices[0].finish_reason)
        return time.perf_counter() - began


def vision(folder: Path, rounds: int) -> None:
    print("| Detail | First question, s | Second question, s | Ratio |\n|---|---|---|---|")
    with serving([*TOKENMILL, "serve", SEER], folder / "log") as (url, _):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
        for detail in ("auto", "low"):
            pairs = []
            for _ in range(rounds):
                image = {"url": f"data:image/png;base64,{base64.b64encode(made_up_image()).decode()}", "detail": detail}
                pairs.append(
                    [first_token_seconds(client, image, each) for each in ("What is this?", "Is any of it red?")]
                )
            first, second = map(statistics.median, zip(*pairs, strict=True))
            print(f"| {detail} | {first:.2f} | {second:.3f} | 1/{first / second:.0f} |")


def audio(folder: Path) -> None:
    print(
        "\n| Preset | Users | Seconds of audio a second | Real-time factor | First audio, ms |\n|---|---|---|---|---|"
    )
    for model, preset in ((LISTENER, "transcription"), (VOICE, "speech")):
        with serving([*TOKENMILL, "serve", model], folder / "log") as (url, _):
            for users in (1, 8):
                load = [
                    "--concurrency",
                    users,
                    "--requests",
                    24,
                    "--warmup",
                    1,
                    "--record",
                    folder / f"{preset}{users}",
                ]
                result = json.loads(tokenmill("bench", url, "--workload", preset, *load, "--json", "-"))
                units, first = result["units"], result["ttft_ms"]
                pace, waited = units["real_time_factor"]["p50"], f"{first['p50']:.0f}" if first else ""
                print(f"| {preset} | {users} | {units['audio_s_per_s']:.1f} | {pace:.3f} | {waited} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as folder:
        vision(Path(folder), parser.parse_args().rounds)
        audio(Path(folder))


if __name__ == "__main__":
    main()
