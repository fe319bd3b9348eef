"""A script on real ranks, with a limit on its steps and observers of its own."""

from spmd_types._checker.events import Observer
from spmd_types._script.job import run_locally
from spmd_types._script.records import ScriptSpec

LONG_RUN = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(100):
    model(torch.ones(1, 2)).sum().backward()
    optimizer.step()
"""


class CountSteps(Observer):
    count = 0

    def after_step(self, optimizer):
        self.count += 1

    def result(self):
        return self.count


def test_real_ranks_stop_after_the_steps_asked_for(tmp_path):
    (tmp_path / "train.py").write_text(LONG_RUN)
    spec = ScriptSpec(
        str(tmp_path / "train.py"), world_size=2, steps=2, observers={"steps": CountSteps}
    )
    progress = {0: [], 1: []}
    results = run_locally(spec, lambda rank, doing: progress[rank].append(doing))
    phases = ["forward", "backward", "optimizer"]
    for rank in (0, 1):
        result = results[rank]
        assert (result.failure, result.finished, result.stopped) == (None, True, True)
        assert (result.steps, result.observed) == (2, {"steps": 2})
        assert progress[rank] == [f"step {n} of 2: {phase}" for n in (1, 2) for phase in phases]
