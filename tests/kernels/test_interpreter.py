"""What the demo and the benchmark rest on without a GPU. CI runs this on the oldest and the newest Triton too."""

import pytest
from triton.runtime import interpreter

from support.hard_inputs import reference, relative_error
from support.kernel_calls import KERNELS, TOLERANCE, normal, run


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_kernel_loops_over_its_keys_and_leaves_the_interpreter_as_it_was(device, kernel):
    before = interpreter._patch_lang
    inputs = normal(device, 20, 200, heads=1)
    assert relative_error(run(kernel, *inputs), reference(*inputs)) < TOLERANCE[kernel]
    assert interpreter._patch_lang is before
