import pytest

from support.installs import commit_project


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    return commit_project(tmp_path_factory.mktemp("repository"))
