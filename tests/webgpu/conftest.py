def pytest_configure(config):
    config.addinivalue_line("markers", "slow: `make test-full` runs it, and `make test` does not")
