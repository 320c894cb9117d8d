import pytest

from deg.backends.shader import glslang
from deg.compiler.errors import BackendError


def test_glsl_becomes_spirv():
    assert glslang.compile_glsl("#version 450\n// größe\nvoid main() {}\n")[:4] == b"\x03\x02\x23\x07"


def test_a_refusal_names_the_shader_and_the_cause():
    with pytest.raises(BackendError, match=r"(?s)could not compile faulty.*'nothing' : undeclared"):
        glslang.compile_glsl("#version 450\nvoid main() { nothing = 1; }\n", "faulty")


@pytest.mark.parametrize(
    ("knows", "extension"),
    [(glslang.knows_matrices, "GL_KHR_cooperative_matrix"), (glslang.knows_bfloat16, "GL_EXT_bfloat16")],
)
def test_it_compiles_just_the_extensions_that_it_is_said_to_know(knows, extension):
    try:
        compiled = bool(glslang.compile_glsl(f"#version 450\n#extension {extension} : require\nvoid main() {{}}\n"))
    except BackendError:
        compiled = False
    assert knows() == compiled


def test_a_missing_glslang_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BackendError, match="apt install glslang-tools"):
        glslang.compile_glsl("#version 450\nvoid main() {}\n")
