"""What can be wrong with a gradient, in words."""

from __future__ import annotations

import enum
from collections.abc import Collection
from typing import Final, NamedTuple

from ..._core.diagnostics.codes import Code
from ..trace import Collective, Site
from .axes import Axis

MEASURE: Final = "measure it with `spmd-types verify`, on a small configuration"


class Flaw(NamedTuple):
    """With no code, it is a doubt. Parameters that have equal flaws share a finding."""

    code: Code | None
    reason: str
    remedy: str
    site: Site
    axes: frozenset[Axis] = frozenset()
    """`{axes}` in the text stands for their names."""
    subject: str = "the optimizer would receive a wrong gradient for {names}"
    is_of_scale: bool = False
    is_of_factor: bool = False
    hidden_by: Code | None = None
    """For a doubt that needs no warning of its own."""
    is_meant: bool = False
    """For a doubt about a design that is not judged."""


_AS_THE_OTHERS: Final = "all-reduce the gradient over {axes} before the step, as the others are"


class Circumstance(enum.Enum):
    """Of a gradient that is not summed, with the remedy."""

    LEFT_OUT = _AS_THE_OTHERS
    NONE_SUMMED = (
        "average the gradients over {axes} before the step;\n"
        "if the weights are averaged every N steps instead, check with --steps of more than N"
    )
    RESULT_DROPPED = "a copy of the gradient is summed over {axes}: write that back to the gradient"
    BESIDE_DDP = f"make it a parameter of the model before DDP wraps that,\nor {_AS_THE_OTHERS}"
    DDP_BYPASSED = (
        "call the DDP wrapper and not its `.module`, make the last backward outside no_sync(),\n"
        "and do not move or convert the model once it is wrapped"
    )
    BEYOND_DDP = (
        "if these ranks are data-parallel, give DDP a group that spans {axes} too;\n"
        "if they split the sequence, all-reduce the gradient over {axes} before the step"
    )
    BESIDE_FSDP = (
        "make it a parameter of a module before fully_shard or FSDP takes that,\n"
        f"or {_AS_THE_OTHERS}"
    )
    BEYOND_FSDP = (
        "if these ranks are data-parallel, give fully_shard a mesh that spans {axes} too;\n"
        "if they are tensor-parallel, give them the same batch"
    )


def doubt(reason: str, site: Site, axes: Collection[Axis] = (), remedy: str = MEASURE) -> Flaw:
    return Flaw(None, reason, remedy, site, frozenset(axes))


def _wrong(reason: str, remedy: str, site: Site, axes: Collection[Axis]) -> Flaw:
    return Flaw(Code.WRONG_GRADIENT, reason, remedy, site, frozenset(axes))


def sums_different_inputs(name: str, site: Site, axis: Axis) -> Flaw:
    return _wrong(
        f"the backward of `{name}` combines gradients over {{axes}}, where its input differs",
        "combine them only over the ranks that share that input: check the group;\n"
        "if these ranks should share it, give them the same batch and the same dropout seed",
        site,
        [axis],
    )


def keeps_own_share(name: str, site: Site, axis: Axis) -> Flaw:
    return _wrong(
        f"the forward of `{name}` communicates over {{axes}}, whose ranks go on to use the result "
        "differently, but its backward does not",
        f"sum the gradient over {{axes}} in `{name}.backward`, or where the ranks begin to differ",
        site,
        [axis],
    )


def not_sent_back(name: str, site: Site, axis: Axis) -> Flaw:
    return _wrong(
        f"the forward of `{name}` exchanges its input over {{axes}}, but its backward does not "
        "send the gradient back",
        f"make the opposite exchange over {{axes}} in `{name}.backward`",
        site,
        [axis],
    )


def unequal_batches(site: Site, axes: Collection[Axis]) -> Flaw:
    return _wrong(
        "the ranks of {axes} add up their parts of one lookup here, but look up different batches",
        "give the ranks of {axes} the same batch: split the data by the data-parallel rank",
        site,
        axes,
    )


def unequal_results(name: str, site: Site, axis: Axis) -> Flaw:
    return _wrong(
        f"the forward of `{name}` sums over {{axes}}, but its results differ there, and its "
        "backward sums nothing",
        "if they should be equal, as a vocabulary-parallel loss is, look for a reduction that\n"
        "forward lacks, or for inputs that differ;\n"
        f"if they should differ, make `{name}.backward` the adjoint of its forward",
        site,
        [axis],
    )


def never_summed(name: str | None, site: Site, axis: Axis) -> Flaw:
    if name is None:
        return _wrong(
            "in the layers that end here, the ranks of {axes} apply their shards to one input, "
            "and nothing sums their shares of that input's gradient",
            "pass the input through a Function that returns it as it is, and whose backward\n"
            "all-reduces the gradient over {axes}",
            site,
            [axis],
        )
    return _wrong(
        f"each rank of {{axes}} has only a share of the gradient here, and `{name}` sums nothing",
        f"all-reduce the gradient over {{axes}} in `{name}.backward`",
        site,
        [axis],
    )


def summed_twice(name: str, site: Site, axis: Axis) -> Flaw:
    return _wrong(
        f"every rank of {{axes}} has the whole gradient already, and `{name}` sums it again",
        f"do not sum the gradient in `{name}.backward`",
        site,
        [axis],
    )


def cut_off(call: Collective, *, has_gradient: bool) -> Flaw:
    reason = f"the loss depends on it through this `{call.kind}`, which autograd does not see"
    remedy = (
        f"use a differentiable form, such as torch.distributed.nn.functional.{call.kind};\n"
        "if no gradient is meant to flow, detach its input"
    )
    if has_gradient:
        return doubt(reason, call.site, remedy=f"{remedy};\n{MEASURE}")
    subject = "the optimizer would receive no gradient for {names}"
    return Flaw(Code.WRONG_GRADIENT, reason, remedy, call.site, subject=subject)


def unsummed(site: Site, axes: Collection[Axis], circumstance: Circumstance) -> Flaw:
    reason = "its copies on {axes} each get only their own share, so they would drift apart"
    return _wrong(reason, circumstance.value, site, axes)


def averaged_instead(site: Site) -> Flaw:
    reason = "each rank follows its own gradient, and the weights are averaged here"
    return doubt(reason, site)._replace(is_meant=True)


def unsummed_dtensor(site: Site, axes: Collection[Axis]) -> Flaw:
    return _wrong(
        "it is a DTensor that is replicated on {axes}, but each rank gets only its own share",
        "if these ranks should compute alike, give them the same batch and the same seed;\n"
        'where it is used through to_local(), pass grad_placements=[Partial()], or Partial("avg")\n'
        "if the other gradients are averaged there; or reduce its gradient before the step",
        site,
        axes,
    )


def unsummed_tie(site: Site, axis: Axis) -> Flaw:
    return _wrong(
        "it is tied to a weight of another pipeline stage, and their gradients are not added",
        "all-reduce its gradient over those stages, before the step",
        site,
        [axis],
    )


def oversummed(site: Site, axes: Collection[Axis]) -> Flaw:
    return Flaw(
        Code.UNEQUAL_START,
        "the ranks of {axes} hold different values of it from the start",
        "if they are meant to be copies, build the model under one seed, or broadcast its "
        "weights;\n"
        "if they are shards, experts or other layers, leave them out of that reduction",
        site,
        frozenset(axes),
        "the gradients of {names} are combined over {axes}, where the weights differ",
    )


def mixed_pieces(site: Site, axes: Collection[Axis]) -> Flaw:
    return _wrong(
        "it is scattered over {axes} already, so this adds up different parts of it",
        "remove this reduction: the reduce-scatter, which FSDP makes by itself, has summed it",
        site,
        axes,
    )


def lost_update(site: Site) -> Flaw:
    return _wrong(
        "the next forward reads it, and nothing that an optimizer has written is behind its value",
        "after the step, copy the updated values into the model: gather the shards, or broadcast\n"
        "each weight from the rank that updates it",
        site,
        (),
    )._replace(code=Code.LOST_UPDATE, subject="the update would never reach {names}")


def counted_again(site: Site, axes: Collection[Axis]) -> Flaw:
    return _wrong(
        "a gradient that was already summed over {axes} is added to, and summed again",
        "reduce once, after the last backward; or average each time instead of summing",
        site,
        axes,
    )._replace(is_of_scale=True)


def stale(site: Site) -> Flaw:
    return _wrong(
        "it still holds the gradient of the last update",
        "clear the gradients after each update, with optimizer.zero_grad();\n"
        "if the optimizer holds only some of the parameters, use model.zero_grad()",
        site,
        (),
    )


def scaled_unequally(site: Site, axes: Collection[Axis]) -> Flaw:
    return _wrong(
        "it is multiplied here by a factor that differs on {axes}, as in clipping by a rank's "
        "own norm",
        "reduce the gradients first, and take the norm over all shards;\n"
        "under FullyShardedDataParallel, call the wrapper's own clip_grad_norm_()",
        site,
        axes,
    )._replace(is_of_factor=True)


def clipped_by_stage(site: Site, axis: Axis) -> Flaw:
    return scaled_unequally(site, [axis])._replace(
        reason="it is multiplied here by a factor that comes from this stage's gradients alone",
        remedy="sum the squared norms over the stages, on {axes}, before clipping",
    )


def behind_another(site: Site) -> Flaw:
    reason = "it is clipped by the norm of a gradient that is not summed"
    return doubt(reason, site, remedy="sum that gradient")._replace(hidden_by=Code.WRONG_GRADIENT)


def other_scale(site: Site, ratio: float, axes: Collection[Axis]) -> Flaw:
    return _wrong(
        f"it gets {ratio:.4g} times the multiple of its true gradient that the other parameters "
        "get",
        "look on {axes} for a sum where the others have a mean, or one that is made twice;\n"
        f"or divide its gradient by {ratio:.4g} before the step",
        site,
        axes,
    )._replace(is_of_scale=True)


def no_common_scale(site: Site, *, has_error: bool) -> Flaw:
    reason = "too few parameters are sound to tell which multiple of the true gradient is meant"
    return doubt(reason, site)._replace(hidden_by=Code.WRONG_GRADIENT if has_error else None)


def parted(site: Site, axes: Collection[Axis]) -> Flaw:
    return Flaw(
        Code.COPIES_PART,
        "they are equal on {axes} before this update, and not after it",
        "make the same update on every rank, with the same learning rate; or, if each rank "
        "updates\n"
        "a part, gather or broadcast the parts before the weight is next used",
        site,
        frozenset(axes),
        "the copies of {names} would drift apart",
    )


def unequal_rates(site: Site, axes: Collection[Axis]) -> Flaw:
    return parted(site, axes)._replace(
        reason="their learning rate is set here by a metric that differs on {axes}",
        remedy="average the metric over {axes} first",
    )


def conditional(site: Site, axes: Collection[Axis]) -> Flaw:
    return doubt(
        "whether the step is made depends on this value, which differs on {axes}",
        site,
        axes,
        "decide together: all-reduce the value first, such as isfinite(loss) with ReduceOp.MIN",
    )
