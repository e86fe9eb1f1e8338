"""`wheel_lane.sh` on a machine that has no Python from 3.12 on."""

import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.mark.parametrize(("required", "status", "message"), [("0", 0, "SKIPPED"), ("1", 1, "required here")])
def test_the_lane_says_why_it_does_not_run(required, status, message, tmp_path):
    for program in ("dirname", "head", "ls", "mktemp", "rm"):
        (tmp_path / program).symlink_to(shutil.which(program))
    (tmp_path / "jaxgen-0.whl").touch()
    command = [shutil.which("bash"), Path(__file__).with_name("wheel_lane.sh"), tmp_path, "1"]
    environment = {"PATH": str(tmp_path), "HOME": str(tmp_path), "REQUIRE_WHEEL_LANE": required}
    ran = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ran.returncode == status
    assert message in ran.stderr and "need Python 3.12" in ran.stderr
