"""Our models' weights, run by transformers' own forward pass."""

from copy import deepcopy

import torch
from transformers import AutoModelForCausalLM

from vlm_hidden_evo.data.prompts import MEDIA


def stock_llm(vlm):
    """transformers' own model with the weights of `vlm`, and eager attention."""
    stock = AutoModelForCausalLM.from_config(deepcopy(vlm.decoder.config), attn_implementation="eager").eval()
    for theirs, block in zip(stock.model.layers, vlm.decoder.blocks, strict=True):
        theirs.load_state_dict(block.layer.state_dict())
    stock.model.embed_tokens, stock.model.norm, stock.lm_head = (
        vlm.decoder.embedding,
        vlm.decoder.norm,
        vlm.decoder.head,
    )
    return stock


def expanded(example, copies):
    return torch.tensor([token for each in example.tokens for token in [each] * (copies if each == MEDIA else 1)])


def overwritten(vlm, example):
    """The stock LLM's output with the key-only rows of a full-length sequence overwritten before each layer."""
    layerwise = getattr(vlm.paradigm, "layerwise", vlm.paradigm)
    hybrid = layerwise is not vlm.paradigm
    tokens, stock = expanded(example, 32 if hybrid else 16), stock_llm(vlm)
    visual, features = (tokens == MEDIA).nonzero()[:, 0], vlm.encoder(example.pixels)
    key_only = visual[::2] if hybrid else visual
    embeddings = stock.model.embed_tokens(tokens.clamp(min=0))
    if hybrid:
        embeddings[visual[1::2]] = vlm.paradigm.in_context.connector(features).flatten(0, 1)
    for layer, connector in zip(stock.model.layers, layerwise.connectors, strict=True):
        rows = connector(features).flatten(0, 1)[None]
        layer.register_forward_pre_hook(lambda _, args, rows=rows: (args[0].index_copy(1, key_only, rows), *args[1:]))
    in_stream = torch.ones(len(tokens), dtype=torch.bool).index_fill(0, key_only, False)
    return stock(inputs_embeds=embeddings[None], output_attentions=True), tokens, in_stream


def eager_pass(vlm, example):
    """Stock attention maps and layer inputs for IN-CT, with the sequence's tokens."""
    tokens, stock, states = expanded(example, 16), stock_llm(vlm), []
    embeddings = stock.model.embed_tokens(tokens.clamp(min=0))
    embeddings[tokens == MEDIA] = vlm.paradigm.connector(vlm.encoder(example.pixels)).flatten(0, 1)
    with stock.model.norm.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0])):
        output = stock(inputs_embeds=embeddings[None], output_attentions=True, output_hidden_states=True)
    return output, tokens, torch.cat([*output.hidden_states[:-1], *states])
