"""Which tests the quick run leaves out, besides those marked `slow`. Patterns match test ids, from `tests/` on."""

import re

# Each starts a server, a browser, a compiler, a build or a child that imports torch.
SLOW_FIXTURES = {"browser", "build", "comfy_server", "compiling", "plant", "repository", "server", "worker"}
SLOW = [
    # Many launches under Triton's interpreter
    r"kernels/test_(accuracy|anchor|forward|masks|wide)\.py",
    r"attention_backends/test_(opinfo|trained_model)\.py",
    r"attention_backends/guard/.*no_false_alarm_on_the_hard_inputs",
    r"nodes/test_benchmark\.py::test_a_model_is_sampled",
    r"nodes/patching/test_guard\.py.*sage_triton",
    # Compiles, child processes and installs
    r"nodes/patching/test_compile\.py",
    r"nodes/test_server\.py",
    r"cli/test_(bench|tune|verify)\.py::test_(?!bad_input|restore)",
    r"cli/test_doctor\.py::test_every_backend",
    r"install/",
    r"scripts/test_sampling_figures\.py",
    r"tools/benchmark/test_(compile_pool\.py|measure\.py::test_a_capture)",
    r"tools/doctor/test_(trials\.py|logs\.py::test_100_megabytes)",
    r"tools/tuning/test_job\.py",
]
# One real use of each slow layer stays in the quick run.
QUICK = [
    r"kernels/test_forward\.py::test_(head_sizes\[(40|128)-|a_head_is_split|views|nan_in_an_input.*fa2)",
    r"kernels/test_accuracy\.py::.*\[outlier keys\]",
    r"kernels/test_masks\.py::test_(a_fully_masked_row|hidden_tiles)",
    r"kernels/test_wide\.py::test_the_backend_takes",
    r"radeon/test_kernels\.py::test_ragged_lengths\[fa2-dtype0-64-gfx1100\]",
    r"cli/test_bench\.py::test_with_nothing_installed",
    r"install/test_wheel\.py::test_(?!an_install)",
    r"web/test_selector_node\.py::test_it_shows_which_backends_work",
]


def matches(patterns, item):
    return any(re.match(f"tests/{pattern}", item.nodeid) for pattern in patterns)


def is_slow(item):
    return (matches(SLOW, item) or not SLOW_FIXTURES.isdisjoint(item.fixturenames)) and not matches(QUICK, item)


def unused_patterns(items):
    """A renamed test would otherwise leave the quick run, or join it, unnoticed."""
    return [pattern for pattern in (*SLOW, *QUICK) if not any(matches([pattern], item) for item in items)]
