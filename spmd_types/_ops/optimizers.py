"""Fused optimizer and loss-scaling kernels. A row describes one item of each list."""

from __future__ import annotations

from .labels import elementwise
from .op import BoundCall, Op, rows


def _step(names: str, state: str, counters: str = "state_steps") -> list[Op]:
    def writes(call: BoundCall) -> str:
        # With a scale, the kernel stores the unscaled gradients.
        return f"{state} grads" if call["grad_scale"] is not None else state

    return rows(names, f"input grads {state} {counters}", dims=elementwise, writes=writes)


FOREACH_ROWS = [
    *_step("_fused_adam _fused_adamw", "exp_avgs exp_avg_sqs max_exp_avg_sqs"),
    *_step("_fused_adagrad", "state_sums"),
    *_step("_fused_sgd", "momentum_buffer_list", ""),
    *rows(
        "_amp_foreach_non_finite_check_and_unscale",
        "input found_inf inv_scale",
        "input",
        dims=elementwise,
        unread="found_inf",
    ),
]
ROWS = rows(
    "_amp_update_scale", "input growth_tracker found_inf", dims=elementwise, writes="growth_tracker"
)
