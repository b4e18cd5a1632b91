# Every claim of the paper, tested at the quick size. docs/findings.md says how these settings were chosen.
extends: quick
stage2: {steps: 400}
validations: 6
validation_limit: 60
seeds: [0, 1, 2]
paradigms: [in-ct, lw-at, lw-gc, hybrid, in-ct-isolated, in-ct-2n, lw-gc-token, lw-gc-4]
probed: [in-ct, lw-at, lw-gc, hybrid]
experiments: [cut, freeze, filter, mass, shut, language, evolution]
intervention_limit: 40
keep_weights: false
variants:
  no-text-heavy: # a fifth fewer steps, so that the other tasks get as many samples as before
    paradigms: [in-ct, lw-at]
    stage2: {exclude_sources: text-heavy, steps: 320}
  equal-flops: # IN-CT's step costs 1.55 times LW-AT's FLOPs
    paradigms: lw-at
    seeds: 0
    stage2: {steps: 620}
  low-rate: {paradigms: [in-ct, lw-at], seeds: 0, stage2: {connector_lr: 1.6e-4, llm_lr: 4.0e-5}}
  high-rate: {paradigms: [in-ct, lw-at], seeds: 0, stage2: {connector_lr: 1.0e-3, llm_lr: 2.5e-4}}
  long: {paradigms: [in-ct, lw-at], seeds: 0, stage2: {steps: 800}}
