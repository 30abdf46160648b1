# docker build -t tokenmill .    For GPUs, add --build-arg EXTRAS=torch,valkey; across machines, also ray.
# For vision, transcription, images and video, add media, and for a voice, speech.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
ARG EXTRAS=valkey
RUN apt-get update && apt-get install -y --no-install-recommends g++ make
COPY . /source
RUN python -m venv /opt/tokenmill \
    && /opt/tokenmill/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source[${EXTRAS}]"

FROM ${BASE}
ARG EXTRAS=valkey
# Triton compiles a small launcher at run time.
RUN case "${EXTRAS}" in *torch*) \
        apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*;; \
    esac \
    && useradd --uid 10001 --user-group --create-home tokenmill \
    && install -d -o tokenmill -g tokenmill /weights
COPY --from=build /opt/tokenmill /opt/tokenmill
ENV PATH=/opt/tokenmill/bin:$PATH HF_HUB_CACHE=/weights PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /home/tokenmill
EXPOSE 8000 8080
ENTRYPOINT ["tokenmill"]
CMD ["--help"]
