import boto3
import pytest
from botocore.config import Config


@pytest.fixture(scope="session")
def _clients():
    return {}


@pytest.fixture
def s3(fake_env, _clients):
    """A client of the default fake that makes one attempt. It lasts from test to test."""
    if not _clients:
        config = Config(retries={"total_max_attempts": 1}, parameter_validation=False)
        _clients["s3"] = boto3.Session().client("s3", config=config)
    return _clients["s3"]
