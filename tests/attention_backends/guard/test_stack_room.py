import psutil
import torch

from attention_pack.attention_backends.guard.guarded_run import GuardedRun

CALLS = 2000


def page_faults():
    if psutil.WINDOWS:
        return psutil.Process().memory_info().num_page_faults
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def layer():
    pass


def faults_at(depth):
    if depth:
        return faults_at(depth - 1)
    before = page_faults()
    for _ in range(CALLS):
        layer()
    return page_faults() - before


def test_at_no_depth_does_a_pass_fault_on_each_call():
    run = GuardedRun()
    worst = max(run.evaluate(lambda depth=depth: faults_at(depth), torch.device("cpu")) for depth in range(250))
    assert worst < CALLS / 2
