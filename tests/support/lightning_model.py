"""A small model and its data, and the weights that plain torch reaches with them in one process."""

import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

SAMPLES, WORDS, MAX_NORM = 16, 7, 0.25


class Net(nn.Module):
    """With integer inputs and tied weights, which are what devices get wrong."""

    def __init__(self, seed=0):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(WORDS, 4), nn.Linear(4, 4), nn.Linear(4, WORDS, bias=False)
        self.head.weight = self.embed.weight
        generator = torch.Generator().manual_seed(seed)
        with torch.no_grad():
            for parameter in self.parameters():
                parameter.copy_(torch.randn(parameter.shape, generator=generator))

    def forward(self, word):
        return self.head(self.mix(self.embed(word)).tanh())


def loader(batch_size):
    samples = [{"index": index, "word": index % WORDS, "target": index**2 % 5} for index in range(SAMPLES)]
    return DataLoader(samples, batch_size=batch_size)


def loss_of(logits, batch):
    return nn.functional.cross_entropy(logits.float(), batch["target"])


def optimizer_for(model):
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)


def flat_weights(model):
    return torch.cat([parameter.detach().cpu().float().flatten() for parameter in model.parameters()]).tolist()


def reference(*seen_by_rank):
    """The model after steps of eight samples, of which each rank gave an equal share in the order that it saw them."""
    model, share = Net(), 8 // len(seen_by_rank)
    optimizer, samples = optimizer_for(model), loader(1).dataset
    for start in range(0, len(seen_by_rank[0]), share):
        batch = default_collate([samples[index] for seen in seen_by_rank for index in seen[start : start + share]])
        optimizer.zero_grad()
        loss_of(model(batch["word"]), batch).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM) > MAX_NORM, "clipping must matter"
        optimizer.step()
    return model
