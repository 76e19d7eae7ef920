"""No name and no credential gets into text that people share, wherever that text is cut."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attention_pack.system.child import ChildError, describe_compile_failure
from attention_pack.system.privacy import shareable, shareable_data
from attention_pack.system.shell import Shell
from attention_pack.tools.doctor.logs import sightings

PRIVATE = "QXZ"  # Names and secrets are made of these, which nothing else here holds. So one letter left over shows.
SHELL = Shell("cmd", True, r"C:\Users\amd", "amd")
words = st.text(PRIVATE, min_size=1, max_size=12)
names = st.builds(str.join, st.sampled_from([" ", ".", "-", "'", "ë", "张"]), st.lists(words, min_size=1, max_size=3))
passwords = st.builds(str.join, st.sampled_from("@:/%!+=#"), st.lists(words, min_size=1, max_size=3))
PROFILES = [r"C:\Users\{}\AppData\tcc.exe", "c:/users/{}/x", "/home/{}/.triton", "/Users/{}/x", "/run/media/{}/disk"]
CREDENTIALS = [
    "https://{0}:{0}@example.org/simple",
    "https://example.org/model?type=fp8&token={}",
    "Authorization: Bearer {}",
    "HF_TOKEN={}",
    "--api-key {}",
    "{{'password': '{0} {0}'}}",
]
paths = st.builds(
    lambda form, name, spell: spell(form.format(name)),
    st.sampled_from(PROFILES),
    names,
    st.sampled_from([str, repr, ascii, json.dumps, lambda path: repr(path.encode()), lambda path: repr(f'"{path}"')]),
)
secrets = st.one_of(
    paths,
    names.map(lambda name: repr(rf"C:\Users\{name}")),
    st.builds(str.format, st.sampled_from(CREDENTIALS), passwords),
    words.map(lambda word: f"git+https://{word}@example.org/x hf_{word * 34}"),
)
seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)


def leaked(text):
    return set(text) & set(PRIVATE)


@seeded
@given(st.lists(secrets, min_size=1, max_size=3), st.sampled_from([" ", ", ", "\n", " and "]))
def test_nothing_private_is_left_and_a_second_pass_changes_nothing(parts, between):
    hidden = shareable(f"failed: {between.join(parts)}\nthe end", SHELL)
    assert not leaked(hidden)
    assert hidden.startswith("failed: ")
    assert hidden.endswith("\nthe end")
    assert shareable(hidden, SHELL) == hidden


@seeded
@given(secrets, st.integers(60, 130), st.integers(150, 300))
def test_no_cut_lets_a_part_through(secret, before, after):
    (sighting,) = sightings([f"Command '[{secret} {'.' * before} cuda_utils.c {'.' * (after - 150)} {secret}"])
    assert "cuda_utils.c" in sighting.line
    assert not leaked(sighting.line)
    for kind in ("raised", "crashed"):
        error = f"error: {'.' * after} {secret}"
        assert not leaked(describe_compile_failure(ChildError(kind, error if kind == "raised" else "", error)))


def test_data_keeps_its_shape_and_this_processs_user_is_the_default(monkeypatch):
    for name, value in {"HOME": "/srv/QX", "USERPROFILE": "/srv/QX", "LOGNAME": "ZZ"}.items():
        monkeypatch.setenv(name, value)
    data = {"/srv/QX/a": [1.5, None, ("/data/ZZ/b", True)]}
    assert shareable_data(data) == {"~/a": [1.5, None, ["/data/<user>/b", True]]}


@pytest.mark.parametrize(
    "text",
    [
        "4096 tokens: key=(1, 2), max_tokens=77",
        "http://127.0.0.1:8188/view and https://example.org:443/npm/a@1.0",
        "hf_hub_download_with_a_rather_long_name_of_a_function",
    ],
)
def test_what_only_looks_like_a_credential_stays(text):
    assert shareable(text, SHELL) == text


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        (r"C:\Users\amd\x.py", r"~\x.py"),
        (r"'c:\\users\\AMD\\.triton'", r"'~\\.triton'"),
        ("C:/Users/amd/x", "~/x"),
        (r"C:\Users\amdahl\x", r"C:\Users\<user>\x"),
        (r"C:\Users\Ann O'Neil\AppData", r"C:\Users\<user>\AppData"),
        ("C:/Users/ANNONE~1/AppData", "C:/Users/<user>/AppData"),
        (r"in C:\Users\张三 there is none", r"in C:\Users\<user> there is none"),
        (r"Temp\torchinductor_ann\x", r"Temp\torchinductor_<user>\x"),
        (
            "/mnt/c/Users/ann/x and /home/bob/y and /run/media/eve/z",
            "/mnt/c/Users/<user>/x and /home/<user>/y and /run/media/<user>/z",
        ),
        (r"D:\amd\ComfyUI", r"D:\<user>\ComfyUI"),
        (
            "an AMD card, https://repo.amd.com/rocm, /amdhip64.dll",
            "an AMD card, https://repo.amd.com/rocm, /amdhip64.dll",
        ),
    ],
)
def test_user_names_are_hidden_and_nothing_else(text, hidden):
    assert shareable(text, SHELL) == hidden
