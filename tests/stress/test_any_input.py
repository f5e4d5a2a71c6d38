import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.protocol.strategies import damaged
from tests.stress.targets import TARGETS, seeds


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", TARGETS)
@given(data=damaged(st.sampled_from(seeds())) | st.binary())
def test_any_input_gives_a_result_or_one_of_our_errors(name, data):
    assert TARGETS[name](data) is None
