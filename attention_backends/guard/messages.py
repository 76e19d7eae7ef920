"""What the user hears about NaN that attention did not cause: where it began, and what to try."""

from __future__ import annotations

NOT_THE_CAUSE = "so attention is not the cause of a black image."
MODEL_ADVICE = "Look at the model's precision (try bf16 in place of fp16), its LoRAs and its other patches."


def before_call(subject: str, advice: str, pass_number: int, call_number: int) -> str:
    """Both numbers count from 1."""
    where = f"between attention calls {call_number - 1} and {call_number}"
    if call_number == 1:
        where, advice = "before the first attention call", f"It may have come in with the inputs. {advice}"
    return f"NaN or inf arose in pass {pass_number} of {subject}, {where}, {NOT_THE_CAUSE} {advice}"


def after_last_call(subject: str, advice: str, pass_number: int, calls: int) -> str:
    where = f"after the last attention call, {NOT_THE_CAUSE}" if calls else "which gave the pack no attention call."
    return f"NaN or inf arose in pass {pass_number} of {subject}, {where} {advice}"
