# tokenmill up examples/fleet.yaml
# It downloads a model of 270 MB, and serves it at http://127.0.0.1:8080 under the name chat.
name: laptop

deployments:
  smol:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    settings:
      max_model_len: 4096
      kv_cache_memory_bytes: 256MiB
    replicas: {min: 1, max: 2}
    autoscale: {in_flight: 8, window: 20s, scale_down_delay: 1min}
    # Change a setting, keep some requests coming, and run `tokenmill rollout examples/fleet.yaml`.
    rollout: {steps: 50%, step: 15s, samples: 20, hold: 15s}

services:
  chat:
    deployments: smol
