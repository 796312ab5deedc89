from benchmarks import frozen
from tests.helpers import needs_compiler

GIB = 2**30


@needs_compiler(frozen.TARGET)
def test_8b_trains_in_8_gib_nearly_as_quickly_as_in_bfloat16():
    ours, wide = frozen.beside_bfloat16("h100")
    assert 5 * GIB < ours.peak_bytes <= frozen.LIMITS[2, 2048] * GIB
    assert ours.seconds <= frozen.MOST_TIME * wide.seconds


@needs_compiler(frozen.TARGET)
def test_a_long_row_fits_a_24_gb_card():
    most = frozen.LIMITS[1, 81920]
    assert frozen.fitted(1, 81920, "nf4", f"{most} GiB").peak_bytes <= most * GIB
