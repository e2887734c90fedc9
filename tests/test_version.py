from importlib.metadata import version

from hitmill.schemas.version import VERSION


def test_version_equals_that_of_the_package_metadata():
    assert version("hitmill") == VERSION
