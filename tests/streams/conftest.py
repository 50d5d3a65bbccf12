import pytest

from tests.queue.parts import MODEL


@pytest.fixture(scope="module")
def _gateway(shared_stack):
    shared_stack.add_model(MODEL, runtime="seq2seq", source="org/never-loaded")
    shared_stack.start_redis()
    shared_stack.gateway_process = shared_stack.gateway()


@pytest.fixture
def empty_stack(shared_stack, _gateway):
    """An empty Redis and a gateway. Tests bring their own replicas."""
    shared_stack.redis.flushall()
    shared_stack.api = shared_stack.gateway_process.api
    return shared_stack
