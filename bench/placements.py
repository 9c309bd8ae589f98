"""Compare every public function with its CPU result, on every simulated device and under every PyTorch setting.

Name some calls or settings to run only those. No real GPU is used.
"""

import os
import sys
import tempfile
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from placements import CALLS, SETTINGS, DeviceSetting, results_match, run_call


def format_location(error):
    """Return the last three shapeprobe frames in the traceback of ``error``."""
    frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
    package_frames = [frame for frame in frames if "shapeprobe" in Path(frame.filename).parts]
    return " ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in package_frames[-3:])


def main():
    names, settings = ([name for name in table if name in sys.argv] or list(table) for table in (CALLS, SETTINGS))
    failures = 0
    with tempfile.TemporaryDirectory() as directory:
        os.environ["SHAPEPROBE_CACHE"] = f"{directory}/cache"
        for index, name in enumerate(names):
            expected = run_call(name, DeviceSetting(), Path(directory, str(index)))
            for setting in settings:
                try:
                    actual = run_call(name, SETTINGS[setting], Path(directory, f"{index} {setting}"))
                    assert results_match(actual, expected), f"{actual[:6]} is not {expected[:6]}"
                except Exception as error:
                    print(f"{name}, {setting}: {repr(error)[:110]} ({format_location(error)})", flush=True)
                    failures += 1
    total = len(names) * len(settings)
    print(f"{total - failures} of {total} ({len(names)} calls × {len(settings)} settings) agree with the CPU")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
