"""Models and data small enough to train in every framework test, and to train again by hand for reference."""

import os

import torch

from support.processes import REPOSITORY

ROWS = 16
TOKENS = torch.randint(0, 11, (ROWS, 5), generator=torch.Generator().manual_seed(1))
TOKENS[:, 0] = torch.arange(ROWS)  # A row's first token is its number.


def with_support(env):
    """Those variables, and the path by which a child process imports this module."""
    inherited = env.get("PYTHONPATH") or os.environ.get("PYTHONPATH")
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, [str(REPOSITORY / "tests"), inherited]))}


class Bigram(torch.nn.Module):
    """Predicts each token from the one before, with tied weights. Its argument is a batch of `TOKENS`."""

    def __init__(self, dropout=0.0, seed=0):
        super().__init__()
        self.embedding, self.hidden = torch.nn.Embedding(ROWS, 4), torch.nn.Linear(4, 4)
        self.dropout, self.head = torch.nn.Dropout(dropout), torch.nn.Linear(4, ROWS, bias=False)
        self.head.weight = self.embedding.weight
        generator = torch.Generator().manual_seed(seed)
        for parameter in self.parameters():
            parameter.data = torch.randn(parameter.shape, generator=generator)

    def forward(self, tokens):
        logits = self.head(self.dropout(self.hidden(self.embedding(tokens[:, :-1]))))
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


def tiny_gpt2(dropout=0.0):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": ROWS, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop"), dropout) | {"attn_pdrop": 0.0}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0))
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data = torch.randn(parameter.shape, generator=generator) / 2
    return model


def weights_of(model):
    return {name: parameter.detach().cpu().clone() for name, parameter in model.named_parameters()}


def train_by_hand(model, steps, *, loss=None, max_norm=None, **sgd):
    """Train in this process on the CPU, on the rows that each step lists. Returns the losses and gradient norms."""
    optimizer, history = torch.optim.SGD(model.parameters(), **sgd), []
    for rows in steps:
        value = loss(model, rows) if loss else model(TOKENS[rows])
        value.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm or float("inf"))
        optimizer.step()
        optimizer.zero_grad()
        history.append((value.item(), norm.item()))
    return history


def rows_per_step(rows_per_rank, size):
    """Join what the ranks saw, `size` rows of each per step."""
    starts = range(0, len(rows_per_rank[0]), size)
    return [[row for rows in rows_per_rank for row in rows[start : start + size]] for start in starts]


def labelled(row):
    """Rows have different numbers of labels, so that a mean per rank differs from the mean per token."""
    labels = TOKENS[row].clone()
    labels[: 1 + row % 3] = -100
    return {"input_ids": TOKENS[row], "labels": labels}
