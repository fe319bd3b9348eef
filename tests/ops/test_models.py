"""Well-known models take a data-parallel step, with types on parameters and inputs alone."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import spmd_types as spmd
from spmd_types.testing import fake_mesh

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4}
TEXT = SIZES | {"num_key_value_heads": 2, "vocab_size": 10}
RANKS, CLASSES = 2, 10


def llama():
    transformers = pytest.importorskip("transformers")
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT))


def mixtral(**options):
    transformers = pytest.importorskip("transformers")
    config = transformers.MixtralConfig(**TEXT, num_local_experts=4, **options)
    return transformers.MixtralForCausalLM(config)


def looping_mixtral():
    return mixtral(experts_implementation="eager")


def mixtral_with_local_experts():
    """Each rank sorts its own tokens by expert, and then puts them back in order."""

    def locally(forward):
        def run(*args):
            with spmd.local():
                tokens = forward(*args)
            spmd.assert_type(tokens, {"dp": spmd.S(0)})
            return tokens

        return run

    model = mixtral()
    for layer in model.model.layers:
        layer.mlp.experts.forward = locally(layer.mlp.experts.forward)
    return model


def vit():
    transformers = pytest.importorskip("transformers")
    config = transformers.ViTConfig(**SIZES, image_size=16, patch_size=4, num_labels=CLASSES)
    return transformers.ViTForImageClassification(config)


class Block(nn.Module):
    def __init__(self, channels, norm):
        super().__init__()
        wide = 2 * channels
        self.body = nn.Sequential(
            *(nn.Conv2d(channels, wide, 3, 2, 1, bias=False), norm(wide), nn.ReLU(inplace=True)),
            *(nn.Conv2d(wide, wide, 3, 1, 1, bias=False), norm(wide)),
        )
        self.shortcut = nn.Sequential(nn.Conv2d(channels, wide, 1, 2, bias=False), norm(wide))

    def forward(self, x):
        out = self.body(x)
        out += self.shortcut(x)
        return F.relu(out, inplace=True)


def resnet(norm=nn.BatchNorm2d):
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 7, 2, 3, bias=False), norm(4), nn.ReLU(inplace=True)),
        *(nn.MaxPool2d(3, 2, 1), Block(4, norm)),
        *(nn.AdaptiveAvgPool2d((1, 1)), nn.Flatten(), nn.Linear(8, CLASSES)),
    )


def group_norm_resnet():
    return resnet(lambda channels: nn.GroupNorm(2, channels))


def train(build, *, local, batch=3, reduce=True, reduction="sum"):
    """Two steps. Returns the types of the parameters and of the loss."""
    torch.manual_seed(0)
    model = build().train()
    is_text = hasattr(model, "lm_head")
    inputs = torch.randint(CLASSES, (batch, 6)) if is_text else torch.randn(batch, 3, 16, 16)
    labels = torch.randint(CLASSES, (batch, 6) if is_text else (batch,))
    optimizer = torch.optim.AdamW(model.parameters())
    with fake_mesh(dp=RANKS) as mesh, spmd.typecheck(local=local):
        spmd.annotate(model, {"*": {"dp": spmd.R}})
        for tensor in (inputs, labels):
            spmd.assert_type(tensor, {"dp": spmd.S(0)})
        for _ in range(2):
            output = model(inputs)
            logits = getattr(output, "logits", output)
            loss = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction=reduction)
            if local:
                loss = spmd.reinterpret(loss, "dp", src=spmd.V, dst=spmd.P)
            (loss / (RANKS * labels.numel())).backward()
            for parameter in model.parameters() if reduce else ():
                dist.all_reduce(parameter.grad, group=mesh.get_group("dp"))
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        types = {spmd.get_axis_local_type(parameter, "dp") for parameter in model.parameters()}
        return types, spmd.get_axis_local_type(loss, "dp")


@pytest.mark.parametrize("build", [llama, mixtral, looping_mixtral, vit, resnet])
def test_local(build):
    assert train(build, local=True) == ({spmd.R}, spmd.P)


@pytest.mark.parametrize("build", [llama, mixtral_with_local_experts, vit, group_norm_resnet])
def test_global(build):
    assert train(build, local=False) == ({spmd.R}, spmd.P)


@pytest.mark.parametrize("build", [llama, vit, group_norm_resnet])
def test_global_with_one_sample_on_each_rank(build):
    assert train(build, local=False, batch=1) == ({spmd.R}, spmd.P)


@pytest.mark.parametrize("local", [True, False])
def test_a_step_without_the_reduction_is_refused(local):
    with pytest.raises(spmd.SpmdTypeError, match="SPMD201"):
        train(llama, local=local, reduce=False)


@pytest.mark.parametrize(
    ("build", "options", "reason"),
    [
        (resnet, {}, "statistics of its own piece of the batch"),
        (llama, {"reduction": "mean"}, "divide by the size of its own piece"),
        (mixtral, {}, "routing tokens to experts"),
    ],
)
def test_global_mode_says_where_ranks_differ_from_one_process(build, options, reason):
    with pytest.raises(spmd.SpmdTypeError, match=reason):
        train(build, local=False, **options)
