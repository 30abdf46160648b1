import os
import sys

from pydantic_ai import Agent

job, url = sys.argv[1:]
os.environ.update(OPENAI_BASE_URL=f"{url}/v1", ANTHROPIC_BASE_URL=url)
provider = {"chat": "openai-chat", "responses": "openai-responses", "messages": "anthropic"}[job]


def weather(city: str) -> str:
    """Gives the weather in a city."""
    return f"Forecast for {city}: sunny"


agent = Agent(f"{provider}:tiny", tools=[weather])
print(agent.run_sync("How is the weather?").output)
print(agent.run_stream_sync("How is the weather?").get_output())
