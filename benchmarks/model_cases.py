"""Unmodified models from Hugging Face, each with a task that gives one tensor to check."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageClassification

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, DECODED = 1024, 16

Run = Callable[[nn.Module], Tensor]


class Task(NamedTuple):
    load: Callable[[], nn.Module]
    prepare: Callable[[nn.Module], Run]
    """Makes the inputs. What it returns takes the model, or its compiled form."""
    steps: int = 1
    trains: bool = False


def _loader(kind, name: str) -> Callable[[], nn.Module]:
    return lambda: kind.from_pretrained(name, dtype=torch.float32).eval()


def _tokens(model: nn.Module, *shape: int) -> Tensor:
    return torch.randint(model.config.vocab_size, shape)


def _encode(batch: int, length: int, model: nn.Module) -> Run:
    """Sentences of different lengths, padded as a tokenizer would."""
    tokens = _tokens(model, batch, length)
    mask = (torch.arange(length) < torch.linspace(length, length // 2, batch)[:, None]).long()
    return lambda run: run(tokens, attention_mask=mask).last_hidden_state


def _see(batch: int, model: nn.Module) -> Run:
    images = torch.randn(batch, 3, 224, 224)
    return lambda run: run(images)[0]


def _predict(length: int, model: nn.Module, **options: int) -> Run:
    tokens = _tokens(model, 1, length)
    return lambda run: run(tokens, **options).logits


def _decode(model: nn.Module) -> Run:
    with torch.no_grad():
        cache = model(_tokens(model, 1, PROMPT), logits_to_keep=1).cache
    tokens = _tokens(model, DECODED, 1, 1)

    def decode(run: nn.Module) -> Tensor:
        steps = [run(token, cache=cache).logits for token in tokens]
        cache.crop(-DECODED)
        return torch.cat(steps)

    return decode


def _train(batch: int, length: int, model: nn.Module) -> Run:
    tokens = _tokens(model.train(), batch, length)

    def gradient(run: nn.Module) -> Tensor:
        model.zero_grad()
        run(tokens, labels=tokens).loss.backward()
        return model.model.layers[0].self_attn.q_proj.weight.grad

    return gradient


_minilm = _loader(AutoModel, "sentence-transformers/all-MiniLM-L6-v2")
_dinov2 = _loader(AutoModel, "facebook/dinov2-small")
_gpt2 = _loader(AutoModelForCausalLM, "distilbert/distilgpt2")
_resnet = _loader(AutoModelForImageClassification, "microsoft/resnet-50")
_smollm = _loader(AutoModelForCausalLM, SMOLLM)

TASKS = {
    "MiniLM, 8 sentences of up to 128 tokens": Task(_minilm, partial(_encode, 8, 128)),
    "MiniLM, one sentence of 24 tokens": Task(_minilm, partial(_encode, 1, 24)),
    "DINOv2-small, one image": Task(_dinov2, partial(_see, 1)),
    "DistilGPT2, 256 tokens": Task(_gpt2, partial(_predict, 256)),
    "ResNet-50, one image": Task(_resnet, partial(_see, 1)),
    "ResNet-50, 8 images": Task(_resnet, partial(_see, 8)),
    f"SmolLM2, a prefill of {PROMPT} tokens": Task(_smollm, partial(_predict, PROMPT, logits_to_keep=1)),
    f"SmolLM2, decoding each of the next {DECODED}": Task(_smollm, _decode, DECODED),
    "SmolLM2, training on 2 x 256 tokens": Task(_smollm, partial(_train, 2, 256), trains=True),
}
