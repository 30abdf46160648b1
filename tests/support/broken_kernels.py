"""Triton kernels with a fault each, for the tests of the start-up check."""

import importlib
from dataclasses import replace

import torch

from tokenmill.backends.torch import plain


def _norm_without_residual(kernel):
    return lambda x, residual, *rest: kernel(x, residual.clone(), *rest)


def _ragged_end_unwritten(kernel):
    def broken(*arguments):
        out = kernel(*arguments)
        if len(out) == 33:
            out[-1] = 0
        return out

    return broken


def _five_percent_more(kernel):
    return lambda *arguments: kernel(*arguments) * 1.05


def _one_expert_fewer(kernel):
    return lambda x, mixture, *rest: kernel(x, replace(mixture, active=mixture.active - 1), *rest)


def _no_expert_scales(kernel):
    return lambda x, mixture, scores, scales: kernel(x, mixture, scores)


def _sum_not_scaled(kernel):
    return lambda x, residual, norm, update: kernel(x, residual, norm, replace(update, sum_scale=1))


def _no_value_norm(kernel):
    return lambda qkv, angles, layer, batch: kernel(qkv, angles, replace(layer, value_norm=None), batch)


def _causal_images(kernel):
    return lambda queries, layer, batch: kernel(queries, replace(layer, bidirectional_images=False), batch)


def _stores_padding(kernel):
    def broken(qkv, angles, layer, batch):
        return kernel(qkv, angles, layer, replace(batch, stores=batch.stores.clamp(min=0)))

    return broken


def _window_one_longer(kernel):
    return lambda queries, layer, batch: kernel(queries, replace(layer, window=layer.window + 1), batch)


def _no_sinks(kernel):
    return lambda queries, layer, batch: kernel(queries, replace(layer, sinks=None), batch)


def _no_top_p(kernel):
    return lambda logits, floats, *rest: kernel(
        logits, floats.index_fill(1, torch.tensor([1]).to(floats.device), 1), *rest
    )


def _not_a_number(kernel):
    return lambda *arguments: kernel(*arguments) * torch.nan


def _does_not_compile(kernel):
    def broken(*arguments):
        raise RuntimeError("Failed to find C compiler")

    return broken


# Each with the function that it breaks.
FAULTS = {
    "residual": ("add_norm", _norm_without_residual),
    "ragged end": ("linear", _ragged_end_unwritten),
    "scale": ("activate", _five_percent_more),
    "routing": ("experts", _one_expert_fewer),
    "padding": ("rope_and_store", _stores_padding),
    "window": ("attend", _window_one_longer),
    "sinks": ("attend", _no_sinks),
    "expert scales": ("experts", _no_expert_scales),
    "layer scalar": ("add_norm", _sum_not_scaled),
    "value norm": ("rope_and_store", _no_value_norm),
    "images": ("attend", _causal_images),
    "top-p": ("draw", _no_top_p),
    "nan": ("attend", _not_a_number),
    "compiler": ("activate", _does_not_compile),
}


def break_kernel(fault, patch=setattr):
    """The interpreter is slow, so plain PyTorch stands in for all the other kernels."""
    fused = importlib.import_module("tokenmill.backends.torch.fused")
    broken, spoil = FAULTS[fault] if fault else (None, None)
    for name in {name for name, _ in FAULTS.values()}:
        patch(fused, name, spoil(getattr(fused, name)) if name == broken else getattr(plain, name))
