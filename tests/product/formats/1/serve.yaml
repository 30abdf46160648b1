model: HuggingFaceTB/SmolLM2-135M-Instruct
max-model-len: 2K
simulate: true
simulate-step-ms: 2
