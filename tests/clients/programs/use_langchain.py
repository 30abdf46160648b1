import math
import sys

from langchain.agents import create_agent
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

job, url = sys.argv[1:]


def weather(city: str) -> str:
    """Gives the weather in a city."""
    return f"Forecast for {city}: sunny"


if job == "embeddings":
    # By default it sends the token ids of OpenAI's own tokenizer.
    embeddings = OpenAIEmbeddings(model="tiny", base_url=f"{url}/v1", check_embedding_ctx_length=False)
    store = InMemoryVectorStore.from_texts(["Paris is in France.", "Oslo is in Norway.", "def f(): pass"], embeddings)
    [(document, score)] = store.similarity_search_with_score("Oslo is in Norway.", k=1)
    assert math.isclose(score, 1, abs_tol=1e-3)
    print(document.page_content)
else:
    model = ChatOpenAI(model="tiny", base_url=f"{url}/v1", use_responses_api=job == "responses")
    agent = create_agent(model, [weather])
    question = {"messages": [{"role": "user", "content": "How is the weather?"}]}
    print(agent.invoke(question)["messages"][-1].text)
    print("".join(chunk.text for chunk, _ in agent.stream(question, stream_mode="messages")))
