# `full` with the controls that need training, for which eight hours on two cores leave no room.
extends: full
paradigms: [in-ct, lw-at, lw-gc, hybrid, in-ct-isolated, in-ct-2n, lw-gc-token, lw-gc-4]
variants:
  no-text-heavy: # a fifth fewer steps, so that the other tasks get as many samples as before
    paradigms: [in-ct, lw-at]
    stage2: {exclude_sources: text-heavy, steps: 640}
  equal-flops: # a step of IN-CT takes 1.55 times the FLOPs of one of LW-AT
    paradigms: lw-at
    stage2: {steps: 1240}
