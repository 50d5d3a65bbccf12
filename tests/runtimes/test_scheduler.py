"""Long prompts, shared prefixes, and a cache that is full."""

import random
from dataclasses import replace

import pytest

from celeriac_workers.runtimes.base import Request
from celeriac_workers.runtimes.generation import engine as engine_module
from celeriac_workers.runtimes.generation.prefixes import BLOCK_TOKENS
from tests.runtimes.generation import (
    Steps,
    Stock,
    assert_matches_stock,
    drain,
    exactly,
    load,
    outputs,
    rebuilt,
    requests,
    run,
    summary,
)
from tests.runtimes.text_fixtures import one_thread  # noqa: F401
from tests.runtimes.tiny_checkpoints import POSITIONS, save_generator, sentence

# With the start token, these fill three blocks.
SYSTEM = sentence(3 * BLOCK_TOKENS - 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_generator(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="module")
def loaded(folder):
    return load(folder)


@pytest.fixture(scope="module")
def stock(folder):
    return Stock(folder)


@pytest.fixture
def steps():
    return Steps()


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setitem(engine_module.PROMPT_TOKENS_PER_STEP, "cpu", 20)


def test_a_long_prompt_is_read_in_chunks_while_another_job_goes_on(
    loaded, stock, steps, short_chunks
):
    engine = rebuilt(loaded, around=steps)
    jobs = [(sentence(1), exactly(9)), (sentence(89), exactly(3, num_beams=2))]
    engine.join(requests(jobs))

    advanced = []
    for _ in range(5):
        engine.step()
        advanced += [piece.id for piece in engine.pieces()]
        assert engine.generating() == (["0"] if len(advanced) < 5 else ["0", "1"])
    answers = drain(engine)

    assert advanced == ["0"] * 5
    assert steps.token_counts == [21, 21, 21, 21, 12, 3, 3, 1, 1]
    assert [summary(answers[id].output) for id in "01"] == [stock.generate(*job) for job in jobs]


@pytest.mark.parametrize("joins_per_step", [1, 4], ids=["one by one", "all at once"])
def test_a_shared_prefix_is_computed_once(loaded, stock, steps, joins_per_step):
    jobs = [(f"{SYSTEM} {sentence(5, seed)}", exactly(1, num_beams=seed + 1)) for seed in range(4)]

    answers = run(rebuilt(loaded, around=steps), jobs, joins_per_step)

    assert sum(steps.token_counts) == 3 * BLOCK_TOKENS + 4 * 5
    assert [summary(it.output) for it in answers] == [stock.generate(*job) for job in jobs]
    assert {it.usage.input_tokens for it in answers} == {3 * BLOCK_TOKENS + 5}


def test_callers_never_share_a_prefix(loaded, steps):
    engine = rebuilt(loaded, around=steps)

    for caller in ("blue", "green", None, "blue", None):
        engine.join([Request("job", f"{SYSTEM} w4", exactly(1), caller)])
        drain(engine)

    assert steps.token_counts == [49, 49, 49, 1, 1]


def test_a_conversations_next_turn_reuses_the_answer_too(loaded, stock, steps):
    engine = rebuilt(loaded, around=steps)
    (first,) = outputs(engine, [(SYSTEM, exactly(20, suppress_tokens=[0, 1, 3]))])
    steps.clear()

    assert_matches_stock(engine, stock, [(f"{SYSTEM}{first['text']} w9", exactly(4))])
    assert steps.token_counts[0] == 20 + 1 - BLOCK_TOKENS


def test_unused_prefixes_give_way_and_do_not_grow_the_pool(loaded, stock):
    engine = rebuilt(loaded, slots=16 * 100)

    assert_matches_stock(engine, stock, [(sentence(40, seed), exactly(1)) for seed in range(12)])
    assert engine._cache.size == 100


def test_no_job_reserves_room_for_its_longest_answer(loaded):
    stop_at_once = {"max_new_tokens": POSITIONS - 10, "logit_bias": {"2": 100}}

    answers = run(rebuilt(loaded, slots=POSITIONS), [(sentence(4), stop_at_once)] * 8, 8)

    assert {answer.batch_size for answer in answers} == {8}


def test_in_a_full_cache_the_youngest_steps_back_and_continues_where_it_was(loaded, stock, steps):
    engine = rebuilt(loaded, slots=60, around=steps)
    jobs = [(sentence(5, seed), exactly(40)) for seed in range(2)]
    engine.join(requests(jobs))

    texts, answers, rooms = {"0": "", "1": ""}, [], set()
    while len(engine):
        answers += engine.step()
        rooms.add(engine.room())
        for piece in engine.pieces():
            texts[piece.id] += piece.text

    assert [(it.id, it.batch_size) for it in answers] == [("0", 2), ("1", 2)]
    assert [summary(it.output) for it in answers] == [stock.generate(*job) for job in jobs]
    assert texts == {it.id: it.output["text"] for it in answers}
    assert 0 in rooms
    assert len(steps) < 2 * 40
    assert engine._cache.size <= 60


@pytest.mark.parametrize("family", ["llama", "t5", "gpt_neox"])
@pytest.mark.parametrize("seed", range(3))
def test_any_mix_in_a_small_cache_gives_the_same_outputs_and_leaks_no_slot(
    tmp_path, family, seed, short_chunks
):
    chance, roomy = random.Random(seed), load(save_generator(tmp_path, family))
    kinds = [
        {},
        {"num_beams": 3},
        {"do_sample": True, "seed": 1, "stop": "w9"},
        {"do_sample": True, "num_return_sequences": 3},
    ]
    jobs = [
        (
            f"{sentence(chance.choice([15, 31, 40]))} {sentence(chance.randint(0, 9), number)}",
            chance.choice(kinds) | {"max_new_tokens": chance.randint(1, 20), "min_new_tokens": 1},
        )
        for number in range(24)
    ]
    expected = outputs(roomy, jobs)
    engine, queue, answers = rebuilt(roomy, slots=115), requests(jobs), {}

    dropped = set()
    while queue or len(engine):
        count = min(engine.room(), chance.randint(0, 3))
        assert engine.join(queue[:count]) == []
        del queue[:count]
        if len(engine) and chance.random() < 0.05:
            dropped.add(job_id := chance.choice(list(engine._jobs)))
            engine.drop(job_id)
        answers |= {answer.id: answer.output for answer in engine.step()}

    assert answers == {str(n): it for n, it in enumerate(expected) if str(n) not in dropped}
    assert engine._cache.size <= 115
    assert engine._cache.taken == engine._scheduler._prefixes.unused_slots


def test_an_urgent_job_has_its_first_step_to_itself_and_changes_no_answer(loaded):
    steps, jobs = Steps(), [(sentence(length), exactly(6)) for length in (4, 5, 6)]
    engine, (running, waiting, urgent) = rebuilt(loaded, around=steps), requests(jobs)
    engine.join([running])
    engine.step()

    engine.join([waiting, replace(urgent, is_urgent=True)])
    answers = drain(engine)

    assert steps.token_counts[:3] == [5, 7, 1 + 1 + 6]
    assert [answers[id].output for id in "012"] == outputs(rebuilt(loaded), jobs)
