import asyncio
import os
import sys

from llama_index.core import Document, VectorStoreIndex
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.embeddings.openai_like import OpenAILikeEmbedding
from llama_index.llms.openai_like import OpenAILike

job, url = sys.argv[1:]


def weather(city: str) -> str:
    """Gives the weather in a city."""
    return f"Forecast for {city}: sunny"


async def ask():
    # This class learns nothing from the server, so the caller says what the model can do.
    model = OpenAILike(model="tiny", api_base=f"{url}/v1", is_chat_model=True, is_function_calling_model=True)
    return await FunctionAgent(tools=[weather], llm=model).run("How is the weather?")


if job == "embeddings":
    # The long document's default chunks are longer than the embedder's context.
    documents = [Document(text="Oslo is in Norway."), Document(text="Paris is a large city in France. " * 400)]
    embedder = OpenAILikeEmbedding(model_name="tiny", api_base=f"{url}/v1", api_key=os.environ["OPENAI_API_KEY"])
    index = VectorStoreIndex.from_documents(documents, embed_model=embedder)
    print(index.as_retriever().retrieve("Oslo is in Norway.")[0].text)
else:
    print(asyncio.run(ask()))
