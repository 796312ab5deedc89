"""The same three models in PyTorch, for a step under torch.amp. Only the timing is compared."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks import workloads


class Transformer(nn.Module):
    def __init__(self, model):
        super().__init__()
        width = model.width
        self.tokens, self.places = (
            nn.Embedding(n, width) for n in (model.vocabulary, model.context)
        )
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        block = lambda: nn.TransformerEncoderLayer(width, model.heads, 4 * width, **options)
        self.blocks = nn.ModuleList(block() for _ in range(model.layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, model.vocabulary))

    def forward(self, tokens):
        x = self.tokens(tokens) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x).flatten(0, 1)


class Stage(nn.Module):
    def __init__(self, before, width, stride):
        super().__init__()
        conv = lambda n, s: nn.Sequential(
            nn.Conv2d(n, width, 3, s, 1, bias=False), nn.BatchNorm2d(width)
        )
        self.entry = nn.Sequential(conv(before, stride), nn.ReLU())
        self.branch = nn.Sequential(conv(width, 1), nn.ReLU(), conv(width, 1))

    def forward(self, x):
        x = self.entry(x)
        return functional.relu(x + self.branch(x))


def translate(work):
    model, tensor = work.model, lambda x: torch.from_numpy(np.array(x))
    if isinstance(model, workloads.Transformer):
        tokens = tensor(work.batch).long()
        return Transformer(model), tokens[:, :-1], tokens[:, 1:].flatten()
    x, labels = tensor(work.batch[0]), tensor(work.batch[1]).long()
    if isinstance(model, workloads.MLP):
        width = model.width
        layers = [m for _ in range(model.layers) for m in (nn.Linear(width, width), nn.ReLU())]
        return nn.Sequential(*layers, nn.Linear(width, 16)), x, labels
    sizes = (3, *model.widths)
    stages = [Stage(sizes[i], sizes[i + 1], 2 if i else 1) for i in range(len(model.widths))]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(sizes[-1], 16)
    return nn.Sequential(*stages, *head), x.permute(0, 3, 1, 2), labels


def stepper(work, dtype):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, x, labels = (part.to(device) for part in translate(work))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    scaler = torch.amp.GradScaler(device, 1024, enabled=dtype == "float16")

    def step():
        optimizer.zero_grad()
        with torch.autocast(device, getattr(torch, dtype), enabled=dtype != "float32"):
            loss = functional.cross_entropy(model(x), labels)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        if device == "cuda":
            torch.cuda.synchronize()

    return step


def has_fast_kernels(dtype):
    """Without instructions for a format, torch's CPU kernels are too slow to time in rounds."""
    if dtype == "float32" or torch.cuda.is_available():
        return True
    return getattr(
        torch.ops.mkldnn, f"_is_mkldnn_{'bf16' if dtype == 'bfloat16' else 'fp16'}_supported"
    )()
