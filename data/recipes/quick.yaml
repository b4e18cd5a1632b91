llm: HuggingFaceTB/SmolLM2-135M-Instruct
vision: google/siglip2-base-patch16-224
image_size: 80
stage1: {data: captioned-scenes, steps: 30, batch_size: 8, connector_lr: 1.0e-3}
stage2: {data: training-scenes, steps: 250, batch_size: 8, connector_lr: 1.0e-3, llm_lr: 1.0e-4}
validation_data: validation-scenes
validation_limit: 24
validations: 3
test_data: scenes
probe_limit: 24
probe_new_tokens: 8
