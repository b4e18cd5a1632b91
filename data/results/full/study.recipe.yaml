llm: HuggingFaceTB/SmolLM2-135M-Instruct
vision: google/siglip2-base-patch16-224
image_size: 80
pipeline: square
video_frames: 2
max_length: 4096
precision: auto
stage1:
  data: captioned-scenes
  sources: null
  exclude_sources: null
  steps: 12
  batch_size: 8
  connector_lr: 0.0002
  llm_lr: 0.0
  encoder_lr: 0.0
  warmup: 0.03
  weight_decay: 0.0
  clip_norm: 1.0
stage2:
  data: training-scenes
  sources: null
  exclude_sources: null
  steps: 800
  batch_size: 8
  connector_lr: 0.0004
  llm_lr: 0.0001
  encoder_lr: 0.0
  warmup: 0.05
  weight_decay: 0.0
  clip_norm: 1.0
validation_data: validation-scenes
validation_limit: 60
metric: exact
validations: 6
data_root: null
media_root: null
held_out: []
bad_rows: stop
most_bad_share: 1.0
repaired: {}
micro_batch_tokens: 4096
activation_checkpointing: false
strategy: auto
checkpoint_minutes: 15.0
checkpoint_steps: null
keep_weights: false
trackers: []
slurm: {}
paradigms:
- in-ct
- lw-at
- lw-gc
- hybrid
seeds:
- 0
- 1
- 2
variants:
  half:
    paradigms:
    - in-ct
    - lw-at
    seeds: 0
    stage2:
      steps: 400
  half-low-rate:
    paradigms:
    - in-ct
    - lw-at
    seeds: 0
    stage2:
      steps: 400
      connector_lr: 0.00016
      llm_lr: 4.0e-05
  half-high-rate:
    paradigms:
    - in-ct
    - lw-at
    seeds: 0
    stage2:
      steps: 400
      connector_lr: 0.001
      llm_lr: 0.00025
test_data: scenes
test_limit: null
probe_limit: 24
probe_new_tokens: 8
probed:
- in-ct
- lw-at
- lw-gc
- hybrid
experiments:
- cut
- freeze
- filter
- mass
- shut
- language
- evolution
intervention_limit: 40
suite: null
suite_limit: null
task_folder: null
