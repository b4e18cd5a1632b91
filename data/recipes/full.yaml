# The paper's claims, tested at the quick size. docs/findings.md says how these settings were chosen.
extends: quick
stage2: {steps: 800}
validations: 6
validation_limit: 60
seeds: [0, 1, 2]
experiments: [cut, freeze, filter, mass, shut, language, evolution]
probed: [in-ct, lw-at, lw-gc, hybrid]
intervention_limit: 40
keep_weights: false
variants: # three learning rates, beside which the recipe itself is the run twice as long
  half: {paradigms: [in-ct, lw-at], seeds: 0, stage2: {steps: 400}}
  half-low-rate: {paradigms: [in-ct, lw-at], seeds: 0, stage2: {steps: 400, connector_lr: 1.6e-4, llm_lr: 4.0e-5}}
  half-high-rate: {paradigms: [in-ct, lw-at], seeds: 0, stage2: {steps: 400, connector_lr: 1.0e-3, llm_lr: 2.5e-4}}
