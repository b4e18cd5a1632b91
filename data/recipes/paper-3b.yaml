# The paper's 3B models on LLaVA-NeXT's 700K.
extends: paper-0.5b
llm: Qwen/Qwen2.5-3B-Instruct
