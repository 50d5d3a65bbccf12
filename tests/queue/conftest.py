import pytest


@pytest.fixture(scope="module")
def _redis_server(shared_stack):
    return shared_stack.start_redis()


@pytest.fixture
def empty_stack(shared_stack, _redis_server):
    """A stack with nothing but an empty Redis."""
    shared_stack.redis.flushall()
    return shared_stack
