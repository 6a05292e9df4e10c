import pytest

from whale.errors import InputError
from whale.inputs.units import parse_rate, parse_size, parse_time


@pytest.mark.parametrize(
    ("parse", "expected", "spellings"),
    [
        (parse_rate, 35e9 / 8, ["35 Gbit/s", "35Gbps", "35 gbps", "35 Gb/s", "35000 Mbit / s", "35GbE", "4.375 GB/s"]),
        (parse_rate, 200e9, ["8x200 Gbit/s", "1.6 Tbps", "200GBps", "2e11 bytes/s"]),
        (parse_rate, 2**30, ["1 GiB/s"]),
        (parse_size, 2**34, ["16 GiB", "16G", "16Gi", "16384 MiB", " 16 gib ", 2**34, str(2**34)]),
        (parse_size, 16e9, ["16 GB", "16gb", "0.016 TB"]),
        (parse_time, 20e-6, ["20 us", "20µs", "0.02 ms", "2e-5 s"]),
    ],
)
def test_spellings_agree(parse, expected, spellings):
    assert [parse(text, "field") for text in spellings] == pytest.approx([expected] * len(spellings), rel=1e-12)


@pytest.mark.parametrize(
    ("parse", "value", "advice"),
    [
        (parse_rate, 35, "'35 Gbit/s' or '35 GB/s'"),
        (parse_rate, "35", "bits or bytes"),
        (parse_rate, "100G", "bits or bytes"),
        (parse_rate, "200 mb/s", "'200 Mbit/s' or '200 MB/s'"),
        (parse_rate, "35 GBPS", "bits or bytes"),
        (parse_rate, "4,4 GB/s", "point for decimals"),
        (parse_rate, "0 Gbit/s", "above zero"),
        (parse_rate, "1e999 Gbit/s", "real magnitude"),
        (parse_size, 16, "'16 GiB'"),
        (parse_size, "-1 GiB", "positive"),
        (parse_size, "16 GB/s", "not one of size"),
        (parse_size, True, "positive number"),
        (parse_time, 20, "20 us"),
    ],
)
def test_ambiguous_values_are_refused_with_the_fix(parse, value, advice):
    with pytest.raises(InputError, match=f"^field is .*{advice}"):
        parse(value, "field")
