"""The example transformer, on real ranks, against a model that has no parallelism."""

import contextlib

import torch
import torch.nn.functional as F

import spmd_types as spmd
from examples import transformer
from spmd_types.testing import run

STEPS = 4
CONFIG = transformer.Config()


def reference_logits(w, tokens):
    x = w["embedding.weight"][tokens]
    for layer in range(CONFIG.layers):
        p = {name.split(".")[2]: t for name, t in w.items() if name.startswith(f"layers.{layer}.")}
        h = F.rms_norm(x, x.shape[-1:], p["attention_norm"])
        q, k, v = (
            (h @ p[n].T).unflatten(-1, (CONFIG.heads, -1)).transpose(1, 2)
            for n in ("wq", "wk", "wv")
        )
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + heads.transpose(1, 2).flatten(2) @ p["wo"].T
        x = x + F.gelu(F.rms_norm(x, x.shape[-1:], p["mlp_norm"]) @ p["up"].T) @ p["down"].T
    return F.rms_norm(x, x.shape[-1:], w["norm.weight"]) @ w["head.weight"].T


def reference_training():
    weights = {name: w.requires_grad_() for name, w in transformer.whole_weights(CONFIG).items()}
    optimizer, losses = torch.optim.AdamW(weights.values(), lr=1e-2), []
    for step in range(STEPS):
        optimizer.zero_grad()
        tokens, targets = transformer.whole_batch(CONFIG, 2, step)
        loss = F.cross_entropy(reference_logits(weights, tokens).transpose(1, 2), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return {name: w.grad for name, w in weights.items()}, losses


def train(mesh, local):
    checking = contextlib.nullcontext() if local is None else spmd.typecheck(local=local)
    with spmd.set_current_mesh(mesh):
        with checking:
            model, losses = transformer.train(mesh, STEPS)
        gradients = {}
        for name, p in model.named_parameters():
            shard = spmd.types.partition_spec_get_shard(spmd.get_partition_spec(p), "tp")
            whole = spmd.all_gather(p.grad, "tp", src=shard, dst=spmd.R) if shard else p.grad
            gradients[name] = whole.cpu()
    return gradients, losses


def test_training_matches_one_process_and_checking_changes_no_bit(backend):
    unchecked, *checked = (
        run(train, local, mesh={"dp": 2, "tp": 2}, backend=backend, timeout=300)
        for local in (None, True, False)
    )
    for gradients, losses in unchecked:
        torch.testing.assert_close((gradients, losses), reference_training(), rtol=1e-3, atol=1e-5)
    for results in checked:
        torch.testing.assert_close(results, unchecked, rtol=0, atol=0)
