import asyncio
import os
import sys

from agents import Agent, Runner, function_tool, set_default_openai_api
from pydantic import BaseModel

job, url = sys.argv[1:]
os.environ["OPENAI_BASE_URL"] = f"{url}/v1"
if job == "chat":
    set_default_openai_api("chat_completions")


@function_tool
def weather(city: str) -> str:
    """Gives the weather in a city."""
    return f"Forecast for {city}: sunny"


class Report(BaseModel):
    summary: str


async def main():
    agent = Agent(name="Forecaster", model="tiny", tools=[weather])
    first = await Runner.run(agent, "How is the weather?")
    print(first.final_output)

    streamed = Runner.run_streamed(agent.clone(output_type=Report), "How is the weather? Write a report.")
    async for _ in streamed.stream_events():
        pass
    print(streamed.final_output.summary)

    if job == "responses":
        later = await Runner.run(agent, "Say that again.", previous_response_id=first.last_response_id)
        # Only the stored history can hold the forecast, so no tool is called again.
        assert len(later.raw_responses) == 1


asyncio.run(main())
