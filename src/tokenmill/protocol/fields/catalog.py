"""Every route's table of fields, in the order of the docs."""

from tokenmill.protocol.fields import chat, common, media, messages, ollama, pooling, responses
from tokenmill.protocol.fields.rules import Shape

# The docs list these rows once, and not under each route that has them.
SHARED = (
    Shape("Sampling and scheduling", common.SAMPLING),
    Shape("Reasoning", common.REASONING),
    Shape("Pooled inputs", pooling.INPUTS),
    Shape("Images and video", media.DIFFUSION),
)

BY_ROUTE: dict[str, Shape] = {
    "/v1/chat/completions": chat.CHAT,
    "/v1/completions": chat.COMPLETIONS,
    "/v1/messages": messages.MESSAGES,
    "/v1/messages/count_tokens": messages.MESSAGES,
    "/v1/responses": responses.RESPONSES,
    "/api/chat": ollama.CHAT,
    "/api/generate": ollama.GENERATE,
    "/api/embed": ollama.EMBED,
    "/api/embeddings": ollama.EMBEDDINGS,
    "/tokenize": chat.TOKENIZE,
    "/detokenize": chat.DETOKENIZE,
    "/v1/embeddings": pooling.EMBEDDINGS,
    "/classify": pooling.CLASSIFY,
    "/v1/rerank": pooling.RERANK,
    "/v1/score": pooling.SCORE,
    "/v1/audio/transcriptions": media.TRANSCRIPTIONS,
    "/v1/audio/speech": media.SPEECH,
    "/v1/images/generations": media.IMAGES,
    "/v1/videos": media.VIDEOS,
}
