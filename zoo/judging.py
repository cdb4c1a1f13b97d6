"""What counts as a false alarm or a miss. Any other failure of a test is counted as a crash."""


class FalseAlarm(AssertionError):
    """A clean run failed, or an innocent place was blamed."""


class Miss(AssertionError):
    """A planted fault was not traced to its place, or not proved."""


def expect_pass(report, text):
    if report["verdict"] == "diverged" or report["findings"]:
        raise FalseAlarm(text)
    assert report["verdict"] == "identical" and report["coverage"]["results"], text


def expect_only(report, text, **place):
    """The one finding has these fields, and the runs were identical once it was held fixed."""
    assert report["verdict"] != "inconclusive", text
    guilty = [found for found in report["findings"] if all(found[key] == value for key, value in place.items())]
    problem = f"expected only {place}\n{text}"
    if not guilty or report["verdict"] != "diverged":
        raise Miss(problem)
    if len(report["findings"]) > 1 or len(guilty[0]["modules"]) > 1:
        raise FalseAlarm(problem)
    if not report["explained"]:
        raise Miss(f"not explained; {problem}")
