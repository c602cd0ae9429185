from pathlib import Path

import flyte
import flyte.report
import pytest

from flyteplugins.agents.core import ReportTimeline, abbrev, duration_ms, flush_report


def report_file():
    return Path(flyte.ctx().output_path, "report.html")


def test_short_value_is_inline_and_escaped():
    assert abbrev("<b>R&D</b>") == "&lt;b&gt;R&amp;D&lt;/b&gt;"
    assert abbrev(42) == "42"
    assert abbrev("x" * 300) == "x" * 300


def test_long_value_is_a_preview_that_opens_to_the_whole():
    preview, whole = abbrev("0123456789<script>", limit=10).split("</summary>")
    assert preview.startswith("<details")
    assert "0123456789" in preview
    assert "+8" in preview
    assert "script" not in preview
    assert "0123456789&lt;script&gt;" in whole


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [
        ("2030-01-01T00:00:00", "2030-01-01T00:00:01.250", "1250 ms"),
        ("2030-01-01T00:00:00Z", "2030-01-01T01:00:02+01:00", "2000 ms"),
        ("2030-01-01T00:00:00Z", "2030-01-01T00:00:01", ""),
        (None, "2030-01-01T00:00:00", ""),
        ("soon", "later", ""),
    ],
)
def test_duration_is_in_milliseconds_or_empty(start, end, expected):
    assert duration_ms(start, end) == expected


async def test_flush_publishes_the_timeline_with_its_text_escaped(in_task):
    async def body():
        report, timeline = report_file(), ReportTimeline()
        timeline.heading("<i>support</i>")
        timeline.row(label="<i>refund</i>", detail=abbrev("<i>order</i>"), error="<i>declined</i>")
        assert not report.exists()
        await flush_report()
        return report.read_text()

    page = await in_task(body)
    assert ">Agent</li>" in page
    for text in ("support", "refund", "order", "declined"):
        assert f"&lt;i&gt;{text}&lt;/i&gt;" in page


async def test_report_that_cannot_be_written_is_logged_and_the_task_goes_on(in_task, caplog):
    async def body():
        (obstacle := report_file()).mkdir(parents=True)
        ReportTimeline().row(label="refund")
        await flush_report()
        obstacle.rmdir()
        return "done"

    assert await in_task(body) == "done"
    assert "report could not be written" in caplog.text


async def test_outside_a_task_nothing_is_reported(caplog):
    ReportTimeline().row(label="refund")
    await flush_report()
    assert not flyte.report.current_report().has_content()
    assert not caplog.records
