"""A live cluster of emulated GPUs learns which model each command prefers, and remembers it."""

import pytest

import gpubus

pytestmark = pytest.mark.system

# Each command is four times as fast on its own model. The names alone favour the V100 for both.
OWN_MODEL = {"convolve": "V100", "embed": "K80"}
SCRIPT = 'if [ "$GPUBUS_GPU_MODEL" = {model} ]; then sleep 0.4; else sleep 1.6; fi\n'


def run_in_pairs(client, seeds):
    """Return the models that each command ran on, in order."""
    models = {name: [] for name in OWN_MODEL}
    for seed in seeds:
        commands = [["sh", f"{name}.sh", "--seed", str(seed)] for name in OWN_MODEL]
        results = client.wait(client.submit_many(commands))
        for name, result in zip(OWN_MODEL, results, strict=True):
            assert result.state == "succeeded", result.reason
            models[name] += result.gpu_models
    return models


@pytest.mark.parametrize("seeds", [[1] * 10, range(10)], ids=["one seed", "ten seeds"])
def test_two_commands_end_up_on_their_own_models_and_stay_there_after_a_restart(
    lab, monkeypatch, seeds
):
    lab.start()
    lab.host("new", gpus="2x24G:V100")
    lab.host("old", gpus="2x12G:K80")
    laptop = lab.user("ann")
    monkeypatch.chdir(laptop.work)
    for name, model in OWN_MODEL.items():
        (laptop.work / f"{name}.sh").write_text(SCRIPT.format(model=model))

    with gpubus.Client(laptop.home.state) as client:
        ran_on = run_in_pairs(client, seeds)
        learnt = client.speeds()["commands"]
        lab.head.ok("restart")
        remembered = client.speeds()["commands"]
        after_the_restart = run_in_pairs(client, seeds=[1])

    for name, model in OWN_MODEL.items():
        assert ran_on[name].count(model) >= 6 and ran_on[name][-4:] == [model] * 4, ran_on
        assert after_the_restart[name] == [model]
    for commands in (learnt, remembered):
        fastest = {each["command"].split()[1]: each["speeds"][0]["model"] for each in commands}
        assert fastest == {f"{name}.sh": model for name, model in OWN_MODEL.items()}
