"""Errors as ComfyUI logs them. A call is "path:function", outermost first."""


def frames(calls, form='  File "C:\\ai\\{}", line 7, in {}\n    return x\n           ^\n'):
    return "".join(form.format(*call.replace("/", "\\").split(":")) for call in calls)


def failed_run(message, *calls):
    traceback = f"Traceback (most recent call last):\n{frames(calls)}RuntimeError: {message}\n"
    return f"got prompt\n!!! Exception during processing !!! {message}\n{traceback}\nPrompt executed in 2 seconds\n"


def crash(*calls, other_thread=("threading.py:wait",)):
    other, own = (frames(stack[::-1], '  File "C:\\ai\\{}", line 7 in {}\n') for stack in (other_thread, calls))
    return (
        f"got prompt\nWindows fatal exception: access violation\n\nThread 0x01 (most recent call first):\n{other}\n"
        f"Current thread 0x02 (most recent call first):\n{own}\nException Code: 0xC0000005\n"
    )


def error_report(message, *calls):
    """What the dialog's button copies."""
    return (
        f"# ComfyUI Error Report\n- **Exception Message:** {message}\n\n## Stack Trace\n```\n{frames(calls)}```\n"
        "## System Information\n- **PyTorch Version:** 2.12.0+rocm7.14.0\n"
    )
