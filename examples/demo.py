"""Check the example transformer on 8 pretend ranks: as it is, and with one all-reduce left out."""

from transformer import train

import spmd_types as spmd
from spmd_types.testing import fake_mesh

with fake_mesh(dp=2, tp=4) as mesh:
    print("Two training steps, with data, tensor and sequence parallelism:\n")
    with spmd.typecheck(local=False, on_error="collect") as correct:
        train(mesh, steps=2)
    print(f"{len(correct.errors)} errors; {correct}")

    print("\nThe same, with one norm's gradient left out of the sum over tp:\n")
    with spmd.typecheck(local=False, on_error="collect") as faulty:
        train(mesh, steps=2, forget="layers.1.mlp_norm.weight")
    print(*faulty.errors, sep="\n\n")

if correct.errors or not faulty.errors:
    raise SystemExit("The first run should pass, and the second should not.")
