import json
import sys

import litellm

job, url = sys.argv[1:]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]


def tool_loop(stream, **server):
    messages = [{"role": "user", "content": "How is the weather?"}]
    while True:
        reply = litellm.completion(messages=messages, tools=TOOLS, stream=stream, **server)
        message = (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            city = json.loads(call.function.arguments)["city"]
            messages.append({"role": "tool", "tool_call_id": call.id, "content": f"Forecast for {city}: sunny"})


if job == "rerank":
    documents = ["Paris is in France.", "Oslo is in Norway."]
    for provider in ("hosted_vllm", "cohere"):
        reply = litellm.rerank(model=f"{provider}/tiny", api_base=url, query="Where is Oslo?", documents=documents)
        print(sorted(result["index"] for result in reply.results))
else:
    provider, path = {"chat": ("hosted_vllm", "/v1"), "messages": ("anthropic", ""), "ollama": ("ollama_chat", "")}[job]
    for stream in (False, True):
        print(tool_loop(stream, model=f"{provider}/tiny", api_base=url + path))
