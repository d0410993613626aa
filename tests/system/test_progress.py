"""A running job's pace and total, from what real programs print to the expected start behind it."""

import asyncio
import shlex
import sys
import time

import pytest

from gpubus.services.host.records import JobProgressed
from support.waiting import until
from support.workshopbench import WorkshopBench

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]

# Each script keeps to the clock, so that a busy machine does not change its end.
PACED = """
import json, os, time

def paced(steps):
    began = time.time()
    open("ends", "w").write(str(began + 0.1 * len(steps)))
    for step in steps:
        yield step
        time.sleep(max(began + 0.1 * (step + 1) - time.time(), 0))
"""
WAYS_TO_REPORT = {
    "file": """
for step in paced(range(3000)):
    with open(os.environ["GPUBUS_METRICS"], "a") as file:
        print(json.dumps({"step": step, "total": 3000}), file=file)
""",
    "epochs": """
for step in paced(range(3000)):
    print(f"Epoch [{step // 600 + 1}/5], Step [{step % 600}/600], Loss: 0.3")
""",
    "tqdm": """
from tqdm import tqdm
for step in tqdm(paced(range(3000)), total=3000):
    pass
""",
}
MODEL = """
import time, torch
torch.set_num_threads(1)

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, x, labels=None):
        time.sleep(0.1 if self.training else 0.01)
        return {"loss": (self.layer(x) - labels).square().mean()}

data = [{"x": torch.randn(4), "labels": torch.randn(1)} for _ in range(40)]
"""
TRAINER = """
from transformers import Trainer, TrainingArguments
options = TrainingArguments(
    "out", per_device_train_batch_size=2, num_train_epochs=3, logging_steps=10,
    eval_strategy="epoch", save_strategy="no", report_to=[], use_cpu=True,
)
Trainer(model=Model(), args=options, train_dataset=data, eval_dataset=data).train()
"""
LIGHTNING = """
import lightning

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def validation_step(self, batch):
        self.log("val_loss", self.model(**batch)["loss"], prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

lightning.Trainer(
    max_epochs=3, accelerator="cpu", logger=False, enable_checkpointing=False,
    callbacks=[lightning.pytorch.callbacks.TQDMProgressBar()],
).fit(Module(), torch.utils.data.DataLoader(data, 2), torch.utils.data.DataLoader(data, 8))
"""


@pytest.mark.parametrize("way", WAYS_TO_REPORT)
def test_a_job_with_a_total_gives_the_job_behind_it_a_right_expected_start(shared, way):
    (shared.work / "train.py").write_text(PACED + WAYS_TO_REPORT[way])
    first = shared.submit("--gpus", 4, "--estimate", "2h", "--", sys.executable, "train.py")
    behind = shared.submit("--gpus", 1, "--", "true")

    until(lambda: ((shared.show(first)["progress"] or {}).get("step") or 0) > 40)

    ends_at = float((shared.work / "ends").read_text())
    assert shared.show(first)["progress"]["total"] == 3000
    expected_wait_s = shared.show(behind)["expected_start_at"] - time.time()
    assert expected_wait_s == pytest.approx(ends_at - time.time(), rel=0.1)
    assert b"left" in shared.ok("jobs").stdout


@pytest.mark.parametrize(
    ("script", "totals"), [(TRAINER, {60}), (LIGHTNING, set())], ids=["Trainer", "Lightning"]
)
async def test_a_frameworks_own_output_gives_the_pace_of_its_training(tmp_path, script, totals):
    shop = WorkshopBench(tmp_path)
    try:
        lease = shop.start(1, shlex.join([sys.executable, "-c", MODEL + script]))
        await asyncio.to_thread(until, lambda: lease.number not in shop.workshop.running, 400)
        outcome = await shop.ending(lease)
    finally:
        await shop.close()

    assert outcome.is_success(), shop.stderr(lease)
    posted = [each.metrics for each in shop.events if isinstance(each, JobProgressed)]
    assert {each.total for each in posted if each and each.total} == totals
    assert 4 < outcome.metrics.steps_per_s < 10.5
    assert 0 < outcome.metrics.first_step_s < outcome.run_s - 5
