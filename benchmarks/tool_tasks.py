"""Twenty simple tasks for a real model, through the official SDKs. The tasks and answers are model-written."""

import json
import re
from collections import Counter
from typing import Any

import anthropic
import openai
from speculation import LARGE
from trial import Table, Trial

Call = tuple[str, dict[str, Any]]


def _tool(name: str, description: str, /, **parameters: tuple[str, str]) -> dict[str, Any]:
    properties = {key: {"type": kind, "description": text} for key, (kind, text) in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"name": name, "description": description, "parameters": schema}


TOOLS = [
    _tool("get_weather", "Get the current weather in a city.", city=("string", "The city's name.")),
    _tool("multiply", "Multiply two numbers.", a=("integer", "The first number."), b=("integer", "The second number.")),
    _tool("read_file", "Read the contents of a file.", path=("string", "The file's path.")),
    _tool("get_stock_price", "Get the latest price of a stock.", symbol=("string", "The ticker symbol.")),
    _tool("get_order_status", "Look up the status of an order.", order_id=("integer", "The order's number.")),
]
# The question, and for each right call its result and what the answer must then mention.
TASKS: list[tuple[str, list[tuple[Call, str, str]]]] = [
    *(
        (question, [(("get_weather", {"city": city}), f"{degrees} degrees, cloudy", str(degrees))])
        for question, city, degrees in (
            ("What is the weather in Oslo?", "Oslo", 3),
            ("Is it warm in Nairobi right now?", "Nairobi", 27),
            ("Tell me the current weather for São Paulo.", "São Paulo", 31),
            ("I am about to go out in Toronto. How cold is it?", "Toronto", 11),
        )
    ),
    *(
        (question.format(a, b), [(("multiply", {"a": a, "b": b}), str(a * b), str(a * b))])
        for question, a, b in (
            ("What is {} times {}?", 347, 29),
            ("Multiply {} by {}.", 1207, 83),
            ("Compute {} * {} for me.", 58, 761),
            ("A warehouse has {} boxes with {} screws each. How many screws is that?", 412, 36),
        )
    ),
    *(
        (question.format(path), [(("read_file", {"path": path}), text, word)])
        for question, path, text, word in (
            ("What does {} say?", "notes.txt", "Call the dentist on Friday.", "dentist"),
            ("Open {} and tell me the port.", "/etc/app/config.yaml", "port: 8443", "8443"),
            ("Show me the contents of {}.", "src/main.py", "print('walrus')", "walrus"),
            ("Which version is in the file {}?", "VERSION.md", "4.17.2", "4.17.2"),
        )
    ),
    *(
        (question.format(symbol), [(("get_stock_price", {"symbol": symbol}), price, price)])
        for question, symbol, price in (
            ("What is {} trading at?", "AAPL", "231.45"),
            ("Get me the latest price of {}.", "MSFT", "418.07"),
            ("How much is one share of {}?", "NVDA", "142.88"),
        )
    ),
    *(
        (question.format(number), [(("get_order_status", {"order_id": number}), status, status)])
        for question, number, status in (
            ("Where is my order {}?", 55012, "shipped"),
            ("Check the status of order number {}.", 7731, "cancelled"),
            ("Has order {} arrived yet?", 90210, "delivered"),
        )
    ),
    (
        "What is the weather in Rome and in Dublin?",
        [(("get_weather", {"city": city}), f"{n} degrees", n) for city, n in (("Rome", "24"), ("Dublin", "13"))],
    ),
    (
        "Get the prices of IBM and ORCL.",
        [(("get_stock_price", {"symbol": s}), p, p) for s, p in (("IBM", "251.30"), ("ORCL", "187.62"))],
    ),
]
_ROUNDS = 4
_OPTIONS: dict[str, Any] = {"model": LARGE, "max_tokens": 200, "extra_body": {"temperature": 0}}


class _Chat:
    def __init__(self, url: str, question: str) -> None:
        self._client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
        self._history: list[Any] = [{"role": "user", "content": question}]

    def send(self) -> tuple[str, dict[str, Call]]:
        tools: list[Any] = [{"type": "function", "function": tool} for tool in TOOLS]
        options = {"messages": self._history, "tools": tools, "tool_choice": "auto", **_OPTIONS}
        with self._client.chat.completions.stream(**options) as stream:
            message = stream.until_done().current_completion_snapshot.choices[0].message
        self._history.append(message.to_dict())
        finished = [call for call in message.tool_calls or () if _is_json(call.function.arguments)]
        return message.content or "", {c.id: (c.function.name, json.loads(c.function.arguments)) for c in finished}

    def add(self, call: str, result: str) -> None:
        self._history.append({"role": "tool", "tool_call_id": call, "content": result})


class _Messages:
    def __init__(self, url: str, question: str) -> None:
        self._client = anthropic.Anthropic(base_url=url, api_key="none")
        self._history: list[Any] = [{"role": "user", "content": question}]

    def send(self) -> tuple[str, dict[str, Call]]:
        tools: list[Any] = [
            {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]} for t in TOOLS
        ]
        with self._client.messages.stream(messages=self._history, tools=tools, **_OPTIONS) as stream:
            blocks = stream.get_final_message().content
        self._history.append({"role": "assistant", "content": blocks})
        text = "".join(block.text for block in blocks if block.type == "text")
        return text, {block.id: (block.name, block.input) for block in blocks if block.type == "tool_use"}

    def add(self, call: str, result: str) -> None:
        self._history.append(
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call, "content": result}]}
        )


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _calls_left_in(text: str) -> int:
    """Well-formed calls that came back as text, found with no help from the server's parser."""
    found = 0
    for brace in re.finditer("{", text):
        try:
            value, _ = json.JSONDecoder().raw_decode(text, brace.start())
        except ValueError:
            continue
        found += "arguments" in value and value.get("name") in [tool["name"] for tool in TOOLS]
    return found


def _attempt(agent: _Chat | _Messages, wanted: list[tuple[Call, str, str]], log: list[str]) -> Counter[str]:
    made: list[Call] = []
    tally: Counter[str] = Counter()
    for _ in range(_ROUNDS):
        text, calls = agent.send()
        log.append(f"  {text!r} {list(calls.values())}")
        tally["Well-formed, unparsed"] += _calls_left_in(text)
        if not calls:
            plain = text.replace(",", "").lower()
            tally["Answers with the result"] += bool(made) and all(word in plain for _, _, word in wanted)
            break
        for name, call in calls.items():
            made.append(call)
            agent.add(name, next((result for right, result, _ in wanted if right == call), "Error: no such item."))
    right = sum(call in made for call, _, _ in wanted)
    return tally + Counter(
        {"Calls": len(made), "Right calls": right, "Tasks with just the right calls": right == len(wanted) == len(made)}
    )


async def tool_tasks(trial: Trial) -> Table:
    columns = [
        "Tasks with just the right calls",
        "Calls",
        "Right calls",
        "Answers with the result",
        "Well-formed, unparsed",
    ]
    rows, log = [], []
    async with trial.serve("--kv-cache-memory-bytes", "2GiB", model=LARGE) as (session, _):
        async with session.get("/health") as response:
            url = str(response.url.origin())
        for name, kind in (("openai", _Chat), ("anthropic", _Messages)):
            tally: Counter[str] = Counter()
            for question, wanted in TASKS:
                log.append(question)
                tally += _attempt(kind(url, question), wanted, log)
            rows.append([name, *(str(tally[column]) for column in columns)])
    (trial.out / "tool_tasks.log").write_text("\n".join(log))
    return [["SDK", *columns], *rows]
