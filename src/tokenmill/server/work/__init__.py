"""HTTP for models that are not language models."""

from functools import partial

from tokenmill.pipelines.setup import PipelineSetup
from tokenmill.server.base import Route
from tokenmill.server.work.service import answer
from tokenmill.settings import tasks


def routes_for(setup: PipelineSetup) -> list[Route]:
    """Each kind's module is imported only for its own models, since it may need an extra."""
    if setup.task in tasks.POOLED:
        from tokenmill.server.work import pooling

        handlers = {
            tasks.EMBEDDINGS: pooling.embed,
            tasks.RERANK: pooling.rerank,
            tasks.CLASSIFY: pooling.classify,
            tasks.SCORE: pooling.score,
        }
        paths = {path: path for path in tasks.ROUTES[setup.task]}
        # An embedder ranks by cosine similarity.
        if setup.task == "embed":
            paths[tasks.RERANK] = tasks.RERANK
        paths |= {alias: path for alias, path in tasks.ALIASES.items() if path in paths}
        routes: list[Route] = [("POST", path, partial(answer, handlers[own])) for path, own in paths.items()]
        if setup.task == "embed":
            routes.append(("POST", "/api/embed", partial(answer, partial(pooling.embed_for_ollama, "embed"))))
            routes.append(("POST", "/api/embeddings", partial(answer, partial(pooling.embed_for_ollama, "embeddings"))))
        return routes
    if setup.task == "transcribe":
        from tokenmill.server.work.transcription import Transcriber

        return [("POST", tasks.TRANSCRIPTIONS, partial(answer, Transcriber(setup.checkpoint)))]
    if setup.task == "speak":
        from tokenmill.server.work.speech import Speaker

        return [("POST", tasks.SPEECH, partial(answer, Speaker(setup.checkpoint)))]
    if setup.task == "image":
        from tokenmill.server.work.images import generate_images

        return [("POST", tasks.IMAGES, partial(answer, generate_images))]
    from tokenmill.server.work.videos import Jobs

    return Jobs().routes()
