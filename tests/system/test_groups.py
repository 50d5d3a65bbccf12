"""Models that share a replica's process."""

import random
from concurrent.futures import ThreadPoolExecutor

import psutil

MB = 2**20


def test_a_group_shares_one_process_in_fair_turns(stack, gate):
    journal = {"journal": str(stack.folder / "both.journal")}
    for name in ("busy", "quiet"):
        stack.add_puppet(name, journal, group="g", batch={"max_size": 1})
    api = stack.serve().api
    api.await_running(api.queue("busy", {"gate": gate.name}))
    ids = [api.queue("busy", n) for n in range(50)] + [api.queue("quiet", "mine")]

    gate.open()

    assert {api.ended(job_id)["status"] for job_id in ids} == {"succeeded"}
    assert stack.inputs_seen("both").index("mine") <= 2
    assert len({call["pid"] for call in stack.journal("both")}) == 1


def test_with_room_for_three_of_ten_no_caller_sees_an_error(stack):
    names = [f"m{n}" for n in range(10)]
    for name in names:
        stack.add_puppet(name, {"weights_mb": 100}, group="g")
    api = stack.serve("--memory-budget", "400MiB").api
    api.await_ready("m0")
    picks = random.Random(1).choices(names, k=60)

    with ThreadPoolExecutor(4) as pool:
        jobs = list(pool.map(lambda name: api.predict(name, name).json(), picks))

    assert [job["output"]["echo"] for job in jobs] == picks
    assert {job["attempts"] for job in jobs} == {1}
    assert sum(len(stack.journal(name, "load")) for name in names) > 10
    (pid,) = {load["pid"] for name in names for load in stack.journal(name, "load")}
    assert psutil.Process(pid).memory_info().rss < 400 * MB

    for name in names * 2:
        api.predict("m0", 1).raise_for_status()
        loads = len(stack.journal("m0", "load"))
        api.predict(name, 1).raise_for_status()
        api.predict("m0", 1).raise_for_status()
        assert len(stack.journal("m0", "load")) == loads, "the model in use was unloaded"


def test_models_in_one_process_each_import_their_own_helpers(stack):
    code = (
        "import helpers\nfrom celeriac import Model\n\n"
        "class Named(Model):\n    def predict(self, inputs, params):\n"
        "        return [helpers.NAME] * len(inputs)\n"
    )
    for name in "ab":
        folder = stack.add_model(name, runtime="python", source="model.py:Named", group="g")
        (folder / "model.py").write_text(code)
        (folder / "helpers.py").write_text(f"NAME = {name!r}")
    api = stack.serve().api

    assert [api.predict(name, 1).json()["output"] for name in "ab"] == ["a", "b"]
