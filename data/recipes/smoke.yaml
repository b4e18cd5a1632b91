# Tiny random backbones, for checking that everything runs. It needs no network and learns next to nothing.
llm: tiny-llama
vision: tiny-siglip
precision: fp32
video_frames: 4
max_length: 16384 # each byte is a token
stage1: {data: captioned-scenes, steps: 4, batch_size: 8, connector_lr: 1.0e-3}
stage2: {data: training-scenes, steps: 12, batch_size: 8, connector_lr: 3.0e-3, llm_lr: 3.0e-3}
validation_data: validation-scenes
validation_limit: 4
validations: 2
test_data: scenes
probe_limit: 4
probe_new_tokens: 8
