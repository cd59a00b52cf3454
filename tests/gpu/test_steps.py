import json
import sys

from tests.gpu.__main__ import plan
from tests.gpu.steps import Step, run_steps


def test_each_result_is_on_disk_before_the_next_step_and_none_stops_the_rest(tmp_path):
    def python(name, code, seconds=60):
        return Step(name, [sys.executable, "-c", code], seconds)

    steps = [
        python("fails", "print('so far'); 1 / 0"),
        python("hangs", "import time; time.sleep(60)", 0.2),
        python("looks", f"print(open({str(tmp_path / 'results.json')!r}).read())"),
    ]
    assert not run_steps(steps, tmp_path, {"gpu": "none"})
    seen = json.loads((tmp_path / "looks.log").read_text())["steps"]
    assert [step["result"] for step in seen.values()] == ["failed", "out of time", "not run"]
    assert "so far" in (tmp_path / "fails.log").read_text()
    assert run_steps(steps[2:], tmp_path, {})


def test_the_limits_leave_room_in_eight_minutes():
    assert sum(step.seconds for step in plan("scratch", rehearse=False)) <= 8 * 60 - 20
