# The paper's 0.5B models on LLaVA-NeXT's 700K, and the base of its other runs. docs/paper.md says what to download.
llm: Qwen/Qwen2.5-0.5B-Instruct
vision: google/siglip2-so400m-patch14-384 # 27 x 27 tokens
precision: bf16
max_length: 16000 # ours: the hybrid takes up to twice as many position ids, and the LLM has 32,768
stage1:
  data:
    - {path: $data_root/LLaVA-Pretrain/blip_laion_cc_sbu_558k.json, media_root: $data_root/LLaVA-Pretrain/images}
  connector_lr: 1.0e-3
stage2:
  data: $data_root/LLaVA-NeXT-Data/llava_next_raw_format/llava_next_raw_format_processed.json
  connector_lr: 1.0e-5
  llm_lr: 1.0e-5
  encoder_lr: 2.0e-6
validation_limit: 200
test_limit: 1000
bad_rows: skip
most_bad_share: 0.02 # more than that is a download that went wrong
strategy: zero2
activation_checkpointing: true
micro_batch_tokens: 16384 # about the longest sample; with fewer, a fast GPU waits for the CPU
slurm: {time: "24:00:00", cpus-per-gpu: 8, mem-per-gpu: 96G}
