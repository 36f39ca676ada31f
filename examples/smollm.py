"""An unmodified language model on Wave's kernels. It needs `transformers`, and downloads 270 MB once."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from wave_dsl import kernels

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load_model():
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()


def greedy_tokens(model, prompt, count):
    with torch.inference_mode():
        return model.generate(**prompt, max_new_tokens=count, do_sample=False)[
            0, prompt["input_ids"].shape[1] :
        ]


if __name__ == "__main__":
    model, tokenizer = load_model(), AutoTokenizer.from_pretrained(NAME)
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

    with kernels.accelerate() as report:
        tokens = greedy_tokens(model, prompt, 64)

    assert torch.equal(tokens, greedy_tokens(model, prompt, 64))
    print(tokenizer.decode(tokens, skip_special_tokens=True))
    print(f"\nThese {len(tokens)} tokens are the same as PyTorch's.\n\n{report}")
