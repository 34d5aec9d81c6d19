"""Check that compiled programs give eager's answer, on any device.

`refcompiler conformance` is the command line. From pytest:

    target = Target("xpu", emulate=True)

    @pytest.mark.parametrize("case", list_cases(target, sample=10), ids=str)
    def test_conforms(case):
        result = run_case(case, target)
        assert result.ok, result

`run_case` works in the calling process and resets Dynamo. `run_cases` uses worker processes, and survives a crash.
"""

from refcompiler.conformance.check import run_case
from refcompiler.conformance.records import Case, Outcome, Result, Target
from refcompiler.conformance.suites import list_cases
from refcompiler.conformance.workers import run_cases

__all__ = ["Case", "Outcome", "Result", "Target", "list_cases", "run_case", "run_cases"]
