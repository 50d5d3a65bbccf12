"""Stock Flower, with rows that follow Redis. `tests/test_flower.py` is its contract test."""
