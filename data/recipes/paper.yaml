# All of the paper's runs as one study. The 0.5B mixtures share stage 1.
extends: paper-0.5b
variants:
  500k: paper-0.5b-500k
  onevision: paper-0.5b-onevision
  3b: paper-3b
