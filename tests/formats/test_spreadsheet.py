import pytest
from support import write

from rverify import InputError, load_jobs, parse_jobs

CLEAN = [
    {"name": "a, b", "gpus": 2, "duration": 5400, "resources": {"scratch": "1.5G"}, "exclusive": True},
    {"name": "007", "count": 1200, "submit": 60},
]


def submitted(*times):
    return [entry.job.submitted for entry in parse_jobs([{"submit": time} for time in times])]


@pytest.mark.parametrize(
    "text",
    [
        'name,count,gpus,duration,submit,resources,exclusive\n"a, b",,2,1:30:00,,scratch=1.5G,yes\n007,"1,200",,,1m\n',
        "\ufeffsep=;\r\nName;Count;GPUs;Duration;Submit;Resources.scratch;Exclusive;;\r\n"
        "a, b;;2,0;1,5h;2026-03-01 08:00;1,5G;TRUE;;\r\n;;;;;\r\n007;1 200;-;N/A;01.03.2026 08:01;;0\r\n",
        "Jobs: week 9\n\n\tname\t# notes\tcount\tgpus\tduration\tsubmit\tresources.scratch\texclusive\n"
        '\ta, b\t"two\nlines"\t\t2\t90m\t0\t1.5G\t1\n# a comment\n\t007\t\t1.2E+03\t\t\t60\n\t-\t-\n```\n',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_spreadsheet_gives_what_the_list_gives(tmp_path, text, encoding):
    path = tmp_path / "jobs"
    path.write_bytes(text.encode(encoding))

    def plain(entries):
        return [(entry.copies, entry.job.name, entry.job.request, entry.job.duration) for entry in entries]

    assert plain(load_jobs(path)) == plain(parse_jobs(CLEAN))
    assert [entry.job.submitted for entry in load_jobs(path)] == [0, 60]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,gpu\na,1\n", "jobs.csv:1: unknown column 'gpu'.*did you mean 'gpus'"),
        ("name,gpus,GPUs\na,1,2\n", "given twice"),
        ("name,gpus\n\na,1\nb,many\n", "jobs.csv:4: .*whole number"),
        ("name,gpus\na,1,2\n", "jobs.csv:2: '2' is in column 3"),
        ('name,gpus\n"a,1\nb,2\n', "jobs.csv:2: .*quote"),
        ("name;duration\na;1.200\n", "could mean 1200 or 1.2"),
        ("name,gpus\n", "no jobs"),
        ("name,gpus\na,1\nb,2\nTotal,3\n", "jobs.csv:4: .*a total"),
        ("name,submit\na,46082.3333333\nb,46083\n", "day numbers"),
        ("a,1\nb,2\n", "CSV with a header"),
        ("- after: [a, name, b\n- {", "bad YAML"),
        ("name,submit\na,2026-03-01\nb,10m\n", "jobs.csv:3: .*other jobs have dates"),
    ],
)
def test_mistakes(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_jobs(write(tmp_path / "jobs.csv", text))


@pytest.mark.parametrize(
    ("times", "seconds"),
    [
        (["2026-03-01T08:01:00", "2026-03-01 8:00", 0], [60, 0, 0]),
        (["2026-03-01T08:00:00Z", "2026-03-01T10:00:00.5+01:00", "2026-03-01 03:00 -0500"], [0, 3600.5, 0]),
        (["3/12/2026 11:00 PM", "3/13/2026 12:30 AM"], [0, 5400]),
        (["12/03/26", "13/03/26"], [0, 86400]),
        (["01.03.2026", "02.03.2026"], [0, 86400]),
        (["1/3/2026 8:00", "1/3/2026 9:00"], [0, 3600]),
        (["1-Mar-26", "March 2, 2026", "2026/03/03"], [0, 86400, 172800]),
        (["1-00:00:00", "1.5"], [86400, 1.5]),
    ],
)
def test_the_earliest_date_is_time_0(times, seconds):
    assert submitted(*times) == seconds


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["1/3/2026", "2/3/2026"], "day or the month first"),
        (["13/3/2026", "3/14/2026"], "month first, and others the day"),
        (["2026-03-01T08:00Z", "2026-03-01T08:00"], "time zone"),
        (["2026-02-30"], "not a date"),
    ],
)
def test_doubtful_dates_are_refused(times, message):
    with pytest.raises(InputError, match=message):
        submitted(*times)
