# The paper's 0.5B models without text-heavy data.
extends: paper-0.5b
stage2:
  exclude_sources: [ocr-vqa*, docvqa*, ai2d*, chartqa*, dvqa*, synthdog*]
