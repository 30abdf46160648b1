version: 1
name: sample
gateway: {port: 18380, store: {sqlite: gateway.db}}
deployments:
  smol:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    settings: {simulate: true, max_model_len: 1K}
    replicas: {min: 1, max: 2}
    prices: {input: 1, output: 2}
services:
  chat: {deployments: smol}
