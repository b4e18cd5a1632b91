# A real comparison in 30 to 60 minutes on two CPU cores. docs/results.md says how these settings were chosen.
llm: HuggingFaceTB/SmolLM2-135M-Instruct
vision: google/siglip2-base-patch16-224
image_size: 80 # 5 x 5 tokens
video_frames: 2 # the first and the last
stage1: {data: captioned-scenes, steps: 12, batch_size: 8, connector_lr: 2.0e-4}
stage2: {data: training-scenes, steps: 220, batch_size: 8, connector_lr: 4.0e-4, llm_lr: 1.0e-4, warmup: 0.05}
validation_data: validation-scenes
validation_limit: 24
validations: 3
test_data: scenes
probe_limit: 24
probe_new_tokens: 8
