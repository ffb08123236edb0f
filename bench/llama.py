"""A model of Llama 3 8B's shape in transformers, on "numba_fa" beside "sdpa"."""

import copy
from argparse import Namespace
from functools import partial
from typing import Any

import torch

from numba_fa._timing import Repeater, repeat, seconds_per_call

from .report import Results, markdown

try:
    import transformers

    from numba_fa.integrations.transformers import register
except ImportError:
    raise SystemExit('The llama suite needs transformers: pip install ".[bench]"') from None

_SHAPE = {
    "num_hidden_layers": 16,  # half, so that a training step fits in 80 GB
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "vocab_size": 8192,
}
_TOKENS = 8192
_CHECKED_STEPS = 4
_DEVICE = "cuda"


def measure(options: Namespace) -> Results:
    register()
    torch.manual_seed(0)
    models = _models()
    text = torch.randint(_SHAPE["vocab_size"], (1, _TOKENS + _CHECKED_STEPS), device=_DEVICE)
    prompt = text[:, :_TOKENS].contiguous()
    exact = _float32_logits(models["sdpa"], text)
    tasks = {
        "prefill": (_prefill_logits, _prefill),
        "training step": (_training_logits, _training),
        "decoding a token": (_decoding_logits, _decoding),
    }
    figures, wrong = {}, []
    for task, (logits_of, repeater_of) in tasks.items():
        errors = {name: _error(*logits_of(x, text), exact) for name, x in models.items()}
        if not errors["numba_fa"] <= 2 * errors["sdpa"]:
            wrong.append(f"{task}: the logits' errors are {errors}")
            continue
        repeaters = {name: repeater_of(model, prompt) for name, model in models.items()}
        seconds = seconds_per_call(repeaters, torch.cuda.synchronize, span=0.3)
        figures[task] = {"seconds": seconds, "errors": errors}
    return {"llama": figures, "wrong": wrong, "transformers": transformers.__version__}


def table(results: Results) -> list[str]:
    rows = []
    for task, figures in results["llama"].items():
        ours, theirs = (figures["seconds"][name] for name in ("numba_fa", "sdpa"))
        errors = (f"{figures['errors'][name]:.4f}" for name in ("numba_fa", "sdpa"))
        times = f"{ours * 1e3:.2f}", f"{theirs * 1e3:.2f}"
        rows.append([task, *times, f"{theirs / ours:.3f}", *errors])
    header = ["", "numba_fa (ms)", "sdpa (ms)", "speed-up", "numba_fa's error", "sdpa's error"]
    return [
        f"{_SHAPE['num_hidden_layers']} layers of Llama 3 8B's shape with random bfloat16 weights, "
        f"in transformers {results['transformers']}, on one sequence of {_TOKENS:,} tokens.",
        "An error is the logits' distance from those in float32, relative to their norm.",
        "",
        *markdown(header, rows),
        *(f"\nWrong, and not timed: {line}" for line in results["wrong"]),
    ]


def _models() -> dict[str, Any]:
    """Two that share their parameters."""
    config = transformers.LlamaConfig(
        **_SHAPE, max_position_embeddings=4 * _TOKENS, eos_token_id=None
    )
    with torch.device(_DEVICE):
        theirs = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="sdpa"
        )
    ours = copy.deepcopy(theirs, {id(x): x for x in theirs.parameters()})
    ours.set_attn_implementation("numba_fa")
    return {"numba_fa": ours, "sdpa": theirs}


def _float32_logits(model: Any, text: Any) -> Any:
    """In pieces, since PyTorch may store all the scores in this dtype."""
    wide, cache = copy.deepcopy(model).float().eval(), transformers.DynamicCache()
    with torch.no_grad():
        return torch.cat([wide(x, past_key_values=cache).logits for x in text.split(1024, 1)], 1)


def _error(logits: Any, first: int, exact: Any) -> float:
    expected = exact[:, first : first + logits.shape[1]]
    return ((logits.float() - expected).norm() / expected.norm()).item()


def _prefill_logits(model: Any, text: Any) -> tuple[Any, int]:
    """With the position of the first."""
    with torch.no_grad():
        return model.eval()(text[:, :_TOKENS]).logits, 0


def _training_logits(model: Any, text: Any) -> tuple[Any, int]:
    return model.train()(text[:, :_TOKENS], use_cache=False).logits.detach(), 0


def _decoding_logits(model: Any, text: Any) -> tuple[Any, int]:
    pieces, cache = text.split([_TOKENS, *[1] * _CHECKED_STEPS], 1), transformers.DynamicCache()
    with torch.no_grad():
        logits = [model.eval()(x, past_key_values=cache, logits_to_keep=1).logits for x in pieces]
    return torch.cat(logits[1:], 1), _TOKENS


def _prefill(model: Any, prompt: Any) -> Repeater:
    return partial(repeat, torch.no_grad()(partial(model.eval(), prompt, logits_to_keep=1)))


def _training(model: Any, prompt: Any) -> Repeater:
    parameters = list(model.train().parameters())

    def step() -> Any:
        return torch.autograd.grad(model(prompt, labels=prompt, use_cache=False).loss, parameters)

    return partial(repeat, step)


def _decoding(model: Any, prompt: Any) -> Repeater:
    """The text only grows, so every step has a length that is new, as it has for a user."""
    text, cache = prompt, transformers.DynamicCache()

    def generate(tokens: int) -> None:
        nonlocal text
        text = model.generate(
            text, attention_mask=torch.ones_like(text), past_key_values=cache, max_new_tokens=tokens
        )

    model.eval()
    generate(1)  # the prefill
    return generate
