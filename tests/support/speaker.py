"""A tiny language model of Transformers', with answers of given lengths that take given times."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

PAD, END, WORD = 0, 1, 2
PROMPT = 3


def speaker(spend=lambda seconds: None, prefill_s=0, token_s=0):
    """Without gradients, its first call for a prompt spends `prefill_s`, and each later one `token_s`."""
    ends = {"bos_token_id": END, "eos_token_id": END, "pad_token_id": PAD}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_positions=128, n_embd=4, n_layer=1, n_head=1, **ends))

    def take_time(module, args):
        if not torch.is_grad_enabled():
            spend(prefill_s if args[0].shape[1] == PROMPT else token_s)

    model.transformer.wte.register_forward_pre_hook(take_time)
    return model


def answer(model, lengths, **options):
    """Generates answers of these lengths, each with its end token."""
    prompts = torch.full((len(lengths), PROMPT), WORD)

    def allowed(row, text):
        return [END if len(text) - PROMPT + 1 >= lengths[row] else WORD]

    options = {"max_new_tokens": 100, "attention_mask": torch.ones_like(prompts), **options}
    return model.generate(prompts, prefix_allowed_tokens_fn=allowed, **options)
