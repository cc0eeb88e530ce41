import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from isotropy_icl.models.dropout import Dropout
from isotropy_icl.models.transformer import Architecture, Transformer

CPU = torch.device("cpu")


def scrambled(architecture, seed=0):
    """Biases and gains start at 0 and 1, where a mistake in folding them would not show."""
    model = Transformer(architecture, seed).double()
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn(parameter.shape, generator=generator)
    return model


def random_tokens(model, n_tasks, n_tokens):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(n_tasks, n_tokens, model.embed.in_features, generator=generator).double()


def stock_forward(model, tokens):
    return model.readout(model.encoder(model.embed(tokens), model.stock_mask(tokens))[:, -1])


def gradients(model, logits):
    learned = [p for p in model.parameters() if p.requires_grad]
    return torch.autograd.grad(logits.sin().sum(), learned)


def assert_all_agree(model, *outputs):
    first, *others = [(logits, gradients(model, logits)) for logits in outputs]
    for other in others:
        torch.testing.assert_close(other, first)


architectures = st.builds(
    Architecture,
    n_classes=st.integers(2, 4),
    dim=st.integers(4, 6),
    depth=st.integers(1, 4),
    heads=st.sampled_from([1, 2, 3]),
    width=st.just(12),
    feedforward=st.sampled_from([5, 16]),
    dropout=st.just(0.25),
    norm=st.sampled_from(["post", "pre"]),
    mask=st.sampled_from(["none", "query"]),
    embedding=st.sampled_from(["linear", "padding"]),
    readout=st.sampled_from(["linear", "label_rows"]),
)


@given(architectures, st.integers(1, 3), st.integers(2, 7))
def test_the_definition_the_fast_form_and_pytorchs_modules_agree(architecture, n_tasks, n_tokens):
    model = scrambled(architecture).eval()
    tokens = random_tokens(model, n_tasks, n_tokens)
    assert_all_agree(
        model, model.plain_forward(tokens), model(tokens), stock_forward(model, tokens)
    )


class RecordingDropout(Dropout):
    def __init__(self, rate):
        super().__init__(rate, CPU)
        self.masks = []

    def _bits(self, x):
        bits = super()._bits(x)
        self.masks.append((bits.double() + 2**15) / 2**16 >= 0.25)
        return bits


@pytest.mark.parametrize(("depth", "norm"), list(itertools.product([1, 2, 4], ["post", "pre"])))
def test_every_dropout_sits_where_the_stock_modules_does(depth, norm, monkeypatch):
    architecture = Architecture(3, 4, depth, width=8, feedforward=16, dropout=0.25, norm=norm)
    model = scrambled(architecture).train()
    tokens = random_tokens(model, 3, 6)
    drop = RecordingDropout(0.25)
    fast = model(tokens, drop)
    assert len(drop.masks) == 4 * depth
    drop.masks *= 2

    def replay(x, p, training=True, inplace=False):
        mask = drop.masks.pop(0)
        if x.ndim == 4 and mask.ndim == 3:  # folded attention is [task, token × head, key]
            mask = mask.unflatten(1, (-1, architecture.heads)).transpose(1, 2)
        return x * mask / (1 - p)

    def attend(query, key, value, mask, p, is_causal=False):
        return replay((query @ key.mT / query.shape[-1] ** 0.5).softmax(dim=-1), p) @ value

    monkeypatch.setattr(F, "dropout", replay)
    monkeypatch.setattr(F, "scaled_dot_product_attention", attend)
    assert_all_agree(model, model.plain_forward(tokens, 0.25), fast, stock_forward(model, tokens))
    assert not drop.masks


def test_bfloat16_follows_float32_at_the_papers_size():
    model = Transformer(Architecture(5, depth=3))
    tokens = random_tokens(model, 4, 51).float()
    exact, mixed = (model(tokens.to(t), Dropout(0.1, CPU)) for t in (torch.float32, torch.bfloat16))
    torch.testing.assert_close(mixed, exact, atol=0.03, rtol=0)
    exact, mixed = (torch.cat([g.flatten() for g in gradients(model, y)]) for y in (exact, mixed))
    assert (mixed - exact).norm() < 0.03 * exact.norm()


def test_the_order_of_the_examples_does_not_matter():
    model = scrambled(Architecture(3, 4, 2, width=8, feedforward=8))
    tokens = random_tokens(model, 2, 5)
    torch.testing.assert_close(model(tokens[:, [3, 0, 2, 1, 4]]), model(tokens))


def test_weights_come_from_the_seed_alone_with_the_stock_spread():
    before = torch.get_rng_state()
    first, again, other = (Transformer(Architecture(5, depth=2), seed) for seed in (0, 0, 1))
    assert torch.equal(torch.get_rng_state(), before)
    torch.testing.assert_close(first.state_dict(), again.state_dict(), atol=0, rtol=0)
    assert not torch.equal(first.embed.weight, other.embed.weight)
    lower, upper = first.encoder.layers
    assert not torch.equal(lower.linear1.weight, upper.linear1.weight)
    torch.manual_seed(0)
    stock = nn.TransformerEncoderLayer(128, 2, 512)
    for ours, theirs in zip(upper.parameters(), stock.parameters(), strict=True):
        assert ours.std().item() == pytest.approx(theirs.std().item(), rel=0.2)


def test_the_fixed_embedding_and_readout_are_those_of_section_2():
    model = Transformer(Architecture(3, 4, width=8, embedding="padding", readout="label_rows"))
    token = torch.arange(7.0)
    assert model.embed(token).tolist() == [0, 1, 2, 3, 4, 5, 6, 0]
    assert model.readout(model.embed(token)).tolist() == [4, 5, 6]
    assert not model.embed.weight.requires_grad and not model.readout.bias.requires_grad
