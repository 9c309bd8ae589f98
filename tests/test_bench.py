import shutil
import subprocess
import sys
from pathlib import Path

BENCH = Path(__file__).parents[1] / "bench"


def test_jobs_carry_on_after_a_failure_which_is_named_at_the_end(tmp_path):
    runner = shutil.copy(BENCH / "all.py", tmp_path)
    (tmp_path / "audit.py").write_text("raise SystemExit(3)")
    (tmp_path / "scale.py").write_text("print('scanned')")

    def run(*jobs):
        return subprocess.run([sys.executable, runner, *jobs], capture_output=True, text=True)

    done = run("audit", "scale")
    assert (done.returncode, done.stderr) == (1, "Failed: audit\n")
    assert done.stdout.index("audit FAILED with status 3") < done.stdout.index("scanned\n== scale took")
    assert run("scale").returncode == 0
    misspelt = run("scale", "scael")
    assert misspelt.returncode == 2 and not misspelt.stdout
