import io
import subprocess
import tarfile

import pytest

from support.servers import ROOT

# The commit of each release. Add one whenever main is released.
RELEASES = ["b6d4631"]


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    """A folder with the release's files, from git's history."""
    folder = tmp_path_factory.mktemp(request.param)
    archive = subprocess.run(["git", "archive", request.param], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"these tests need the whole history: {archive.stderr}"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder
