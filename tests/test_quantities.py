import pytest

from dpcourse import quantities as q


@pytest.mark.parametrize(
    ("parse", "typed", "value"),
    [
        (q.parse_bandwidth, "400Gb/s", 50e9),
        (q.parse_bandwidth, "50 GB/s", 50e9),
        (q.parse_bandwidth, "8Gbps", 1e9),
        (q.parse_duration, "200us", 200e-6),
        (q.parse_duration, 0, 0),
        (q.parse_bytes, "80GB", 80e9),
        (q.parse_bytes, "25MiB", 25 * 2**20),
        (q.parse_flops, "989 TFLOPS", 989e12),
        (q.parse_share, "43%", 0.43),
        (q.parse_count, "8.03B", 8_030_000_000),
        (q.parse_count, "7.5 billion", 7_500_000_000),
        (q.parse_count, "8,192", 8192),
        (q.parse_count, "8_192", 8192),
    ],
)
def test_parsing(parse, typed, value):
    assert parse(typed) == pytest.approx(value)


@pytest.mark.parametrize("typed", ["", "B", "-3", "1,5", "1,2345", "nan", 10**400, None, True, 1.5])
def test_a_refusal_names_the_argument(typed):
    with pytest.raises(ValueError, match=r"^layers "):
        q.parse_count(typed, "layers")


def test_formatting():
    sizes = [0, 999, 999.9, 17.625e9, 3e19]
    assert list(map(q.format_bytes, sizes)) == ["0 B", "999 B", "1 kB", "17.6 GB", "30,000 PB"]
    times = [0, 2e-4, 0.292, 4000]
    assert list(map(q.format_duration, times)) == ["0 s", "200 µs", "292 ms", "4,000 s"]
    assert list(map(q.format_count, [64, 8192, 19471, 7.5e9])) == ["64", "8,192", "19.5k", "7.5B"]
